//! A tensor's memory as a buffer, and PyTorch's streams.
#![allow(unsafe_code)]

use crate::errors::local_error;
use pyo3::prelude::*;
use tierce::{
    Result, Stream,
    binding::{DType, RawBuffer, shared_device},
};

/// An address, a number of elements, and what keeps them alive. `_plan.py` or `tensor.rs` has checked
/// that they are valid and aligned, and that a call's input and output do not overlap.
///
/// Its buffer owns nothing, so whoever makes a call keeps the owner until the call has ended.
#[derive(FromPyObject)]
pub struct Memory(pub usize, pub usize, pub Py<PyAny>);

impl Memory {
    pub fn buffer(&self, dtype: DType, stream: Option<&Stream>) -> RawBuffer {
        // SAFETY: see the type. As with any backend, users leave a tensor alone during its call.
        unsafe { RawBuffer::new(dtype, self.0, self.1, stream) }
    }

    pub fn into_owner(self) -> Py<PyAny> {
        self.2
    }
}

/// A GPU's number, and a `cudaStream_t` of it.
#[derive(Clone, Copy, FromPyObject)]
pub struct RawStream(usize, usize);

impl RawStream {
    pub fn open(self) -> Result<Stream> {
        // SAFETY: PyTorch's streams belong to the primary context, and are never destroyed.
        Ok(unsafe { Stream::from_raw(&shared_device(self.0)?, self.1 as *mut _, ()) })
    }
}

/// A stream outside PyTorch's pool, so that no program can be capturing it.
#[pyclass(frozen, module = "tierce._native")]
pub struct PrivateStream(Stream);

#[pymethods]
impl PrivateStream {
    #[new]
    fn new(py: Python, ordinal: usize) -> PyResult<Self> {
        let stream = py.detach(|| Stream::new(&shared_device(ordinal)?));
        stream.map(Self).map_err(|error| local_error(error.to_string()))
    }

    fn handle(&self) -> usize {
        self.0.as_raw() as usize
    }

    /// Unlike PyTorch's, it disturbs no capture on another thread.
    fn synchronize(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).map_err(|error| local_error(error.to_string()))
    }
}
