//! One call of the library's, on checked memory.

use crate::{
    memory::Memory,
    request::{Request, element_type},
    tensor::PlainTensor,
};
use pyo3::{prelude::*, types::PyString};
use std::time::Duration;
use tierce::{
    Stream,
    binding::{DType, RawOp},
};

/// `_plan.py` gives it as a tuple, with the type by its name.
#[derive(FromPyObject)]
pub struct Step<'py>(
    PyRef<'py, Request>,
    #[pyo3(from_py_with = named_type)] DType,
    Option<Memory>,
    Option<Memory>,
);

fn named_type(name: &Bound<PyAny>) -> PyResult<DType> {
    element_type(name.cast::<PyString>()?.to_str()?)
}

impl<'py> Step<'py> {
    /// Returns `None` unless the tensors are plain, of one type, and apart.
    pub fn plain(
        request: PyRef<'py, Request>,
        input: Option<&Bound<PyAny>>,
        output: Option<&Bound<PyAny>>,
    ) -> PyResult<Option<Self>> {
        let input = input.map(PlainTensor::of).transpose()?;
        let output = output.map(PlainTensor::of).transpose()?;
        Ok(match (input, output) {
            (Some(Some(input)), None) => Some(Self(request, input.dtype, Some(input.memory), None)),
            (None, Some(Some(output))) => {
                Some(Self(request, output.dtype, None, Some(output.memory)))
            }
            (Some(Some(input)), Some(Some(output))) if input.suits(&output) => {
                Some(Self(request, input.dtype, Some(input.memory), Some(output.memory)))
            }
            _ => None,
        })
    }

    pub fn op(&self, timeout: Option<Duration>, stream: Option<&Stream>) -> RawOp {
        let Self(request, dtype, input, output) = self;
        RawOp {
            kind: request.0.clone(),
            input: input.as_ref().map(|input| input.buffer(*dtype, stream)),
            output: output.as_ref().map(|output| output.buffer(*dtype, stream)),
            list: Vec::new(),
            // PyTorch times a message only while it is waited for, and programs leave one open for hours.
            timeout: if request.0.is_message() { Some(Duration::MAX) } else { timeout },
        }
    }

    /// What keeps its memory alive.
    pub fn into_owners(self) -> Vec<Py<PyAny>> {
        [self.2, self.3].into_iter().flatten().map(Memory::into_owner).collect()
    }
}
