//! A tensor's memory as a buffer.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use tierce::{Device, DeviceSlice, Element, HostSlice, Result, Stream};

/// An address, a number of elements, and what keeps them alive. `_plan.py` has checked that they
/// are valid and aligned, and that a call's input and output do not overlap.
#[derive(FromPyObject)]
pub struct Memory(usize, usize, Py<PyAny>);

impl Memory {
    pub fn on_host<T: Element>(self) -> HostSlice<T> {
        // SAFETY: see the type. As with any backend, users leave a tensor alone during its call.
        unsafe { HostSlice::from_raw_parts(self.0 as *mut T, self.1, self.2) }
    }

    pub fn on_device<T: Element>(self, stream: &Stream) -> DeviceSlice<T> {
        // SAFETY: as above.
        unsafe { DeviceSlice::from_raw_parts(stream, self.0 as u64, self.1, self.2) }
    }
}

/// A GPU's number, and a `cudaStream_t` of it.
#[derive(Clone, Copy, FromPyObject)]
pub struct RawStream(usize, usize);

impl RawStream {
    pub fn open(self) -> Result<Stream> {
        // SAFETY: PyTorch's streams belong to the primary context, and are never destroyed.
        Ok(unsafe { Stream::from_raw(&Device::open(self.0)?, self.1 as *mut _, ()) })
    }
}
