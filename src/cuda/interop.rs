//! Conversions from the types of cudarc 0.19.

use super::{Device, DeviceSlice, Stream};
use crate::{
    element::Element,
    error::{Error, Result},
};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut};
use std::sync::Arc;

impl TryFrom<Arc<CudaStream>> for Stream {
    type Error = Error;

    fn try_from(stream: Arc<CudaStream>) -> Result<Self> {
        if !stream.context().is_primary() {
            return Err(Error::invalid(
                "the stream has a context of its own: expected the primary one",
            ));
        }
        let device = Device::open(stream.context().ordinal())?;
        // SAFETY: the stream is of that primary context, and keeps itself alive.
        Ok(unsafe { Self::from_raw(&device, stream.cu_stream().cast(), stream) })
    }
}

/// The slice keeps its stream, and cudarc frees it when the result is dropped.
impl<T: Element> TryFrom<CudaSlice<T>> for DeviceSlice<T> {
    type Error = Error;

    fn try_from(mut slice: CudaSlice<T>) -> Result<Self> {
        let stream = slice.stream().clone();
        // This also makes the stream wait for the slice's uses on others, if cudarc tracks them.
        let address = slice.device_ptr_mut(&stream).0;
        // SAFETY: the slice owns that many elements, and nobody else has it now.
        Ok(unsafe { Self::from_raw_parts(&stream.try_into()?, address, slice.len(), slice) })
    }
}
