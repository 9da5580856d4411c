//! Which GPU a context uses. It is opened only when something asks for it.

use crate::{
    cuda::{Device, Stream},
    error::Result,
    sync::lock,
};
use std::sync::{Mutex, atomic::AtomicBool};

pub(crate) struct DeviceBinding {
    chosen: Option<usize>,
    local_rank: usize,
    stream: Mutex<Option<Stream>>,
    /// Whether the program has been given the stream, or has made it wait for one of its own.
    pub is_exposed: AtomicBool,
}

impl DeviceBinding {
    pub fn new(chosen: Option<usize>, local_rank: usize) -> Self {
        Self { chosen, local_rank, stream: Mutex::new(None), is_exposed: AtomicBool::new(false) }
    }

    /// For a derived context: the same GPU, and a stream of its own.
    pub fn derive(&self) -> Self {
        let stream = lock(&self.stream);
        let opened = stream.as_ref().map(|stream| stream.device().ordinal());
        Self::new(opened.or(self.chosen), self.local_rank)
    }

    /// The communication stream. `offered` is the GPU of whatever first needs it.
    pub fn stream(&self, offered: Option<&Device>) -> Result<Stream> {
        let mut stream = lock(&self.stream);
        if let Some(stream) = &*stream {
            return Ok(stream.clone());
        }
        let device = match (self.chosen, offered) {
            (Some(ordinal), _) => Device::open(ordinal)?,
            (None, Some(device)) => device.clone(),
            // A scheduler may show each rank only its own GPU.
            (None, None) => Device::open(self.local_rank % Device::count()?)?,
        };
        Ok(stream.insert(Stream::urgent(&device)?).clone())
    }
}
