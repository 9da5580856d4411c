//! A tensor's memory as a buffer, and PyTorch's streams.
#![allow(unsafe_code)]

use crate::errors::local_error;
use pyo3::prelude::*;
use std::{
    collections::BTreeMap,
    sync::{Mutex, PoisonError},
};
use tierce::{
    Device, Result, Stream,
    binding::{DType, RawBuffer},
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

/// Each GPU is opened once, since that takes several calls to the driver.
fn device(ordinal: usize) -> Result<Device> {
    static OPEN: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = open.get(&ordinal) {
        return Ok(device.clone());
    }
    let device = Device::open(ordinal)?;
    open.insert(ordinal, device.clone());
    Ok(device)
}

/// A GPU's number, and a `cudaStream_t` of it.
#[derive(Clone, Copy, FromPyObject)]
pub struct RawStream(usize, usize);

impl RawStream {
    pub fn open(self) -> Result<Stream> {
        // SAFETY: PyTorch's streams belong to the primary context, and are never destroyed.
        Ok(unsafe { Stream::from_raw(&device(self.0)?, self.1 as *mut _, ()) })
    }
}

/// A stream outside PyTorch's pool, so that no program can be capturing it.
#[pyclass(frozen, module = "tierce._native")]
pub struct PrivateStream(Stream);

#[pymethods]
impl PrivateStream {
    #[new]
    fn new(py: Python, ordinal: usize) -> PyResult<Self> {
        let stream = py.detach(|| Stream::new(&device(ordinal)?));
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
