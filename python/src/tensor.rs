//! Reads plain tensors on the host, for the calls that are too short to be laid out in Python.

use crate::{memory::Memory, request::TYPES};
use pyo3::{intern, prelude::*, sync::PyOnceLock};
use tierce::binding::{DType, overlap};

/// The objects of PyTorch's that a tensor's attributes are compared with.
struct Torch {
    strided: Py<PyAny>,
    types: Vec<(Py<PyAny>, DType)>,
}

fn torch(py: Python<'_>) -> PyResult<&Torch> {
    static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
    TORCH.get_or_try_init(py, || {
        let module = py.import("torch")?;
        let pair = |&(name, dtype): &(&str, DType)| Ok((module.getattr(name)?.unbind(), dtype));
        let types = TYPES.iter().map(pair).collect::<PyResult<_>>()?;
        Ok(Torch { strided: module.getattr("strided")?.unbind(), types })
    })
}

/// A tensor whose values lie in order, aligned, and inside its storage.
pub struct PlainTensor {
    pub dtype: DType,
    pub memory: Memory,
}

impl PlainTensor {
    /// Returns `None` for any other tensor, and for one that is empty.
    pub fn of(tensor: &Bound<PyAny>) -> PyResult<Option<Self>> {
        let py = tensor.py();
        let torch = torch(py)?;
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        let Some(&(_, dtype)) = torch.types.iter().find(|known| dtype.is(&known.0)) else {
            return Ok(None);
        };
        let is_dense = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && tensor.getattr(intern!(py, "layout"))?.is(&torch.strided)
            && !tensor.getattr(intern!(py, "is_nested"))?.is_truthy()?
            && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?;
        if !is_dense {
            return Ok(None);
        }
        let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let len: usize = tensor.call_method0(intern!(py, "numel"))?.extract()?;
        let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let is_backed = address != 0 && storage.len()? >= (offset + len) * dtype.size();
        let memory = Memory(address, len, tensor.clone().unbind());
        Ok((is_backed && address.is_multiple_of(dtype.size())).then_some(Self { dtype, memory }))
    }

    /// Whether the two can be one call's input and output.
    pub fn suits(&self, other: &Self) -> bool {
        let bytes = |&Memory(address, len, _): &Memory| address..address + len * self.dtype.size();
        self.dtype == other.dtype && !overlap(&bytes(&self.memory), &bytes(&other.memory))
    }
}
