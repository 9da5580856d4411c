//! The device buffer that calls take.

use super::{Disposable, Span, Stream, memory::Allocation, stream::Event};
use crate::{
    element::{Bytes, Element},
    error::{Error, Result},
    sync::lock,
};
use std::{
    any::Any,
    fmt,
    marker::PhantomData,
    sync::{Arc, Mutex},
};

/// Elements on a GPU, with the compute stream that works on them.
///
/// A call first waits, on the device, for what that stream has queued.
pub struct DeviceSlice<T> {
    pub(crate) region: Region,
    element: PhantomData<T>,
}

/// A device slice of any type.
pub(crate) struct Region {
    pub(super) address: u64,
    pub bytes: usize,
    pub stream: Stream,
    /// How far the stream had come when a call was started.
    mark: Mutex<Option<Result<Event>>>,
    owner: Owner,
}

type Owner = Arc<Disposable<Box<dyn Any + Send + Sync>>>;

fn shared(owner: impl Any + Send + Sync) -> Owner {
    Arc::new(Disposable::new(Box::new(owner)))
}

impl Region {
    /// The first of each run of regions that share a stream.
    pub(crate) fn one_per_stream<'a>(
        regions: impl IntoIterator<Item = &'a Self>,
    ) -> impl Iterator<Item = &'a Self> {
        let mut previous = None;
        regions.into_iter().filter(move |region| {
            let stream = region.stream.as_raw();
            previous.replace(stream) != Some(stream)
        })
    }

    /// For work on the region's own stream, which its next user follows.
    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: memory is freed only after the work on its stream, by the driver or by its owner.
        unsafe { Span::new(self.address, self.bytes) }
    }

    /// The same memory, which this keeps alive too. It takes any mark.
    pub(crate) fn share(&self) -> Self {
        let stream = self.stream.clone();
        Self { stream, mark: Mutex::new(self.take_mark()), owner: self.owner.clone(), ..*self }
    }

    /// The same, marked now unless it has been already.
    pub(crate) fn share_marked(&self) -> Self {
        let mut shared = self.share();
        shared.mark = Mutex::new(Some(shared.readiness()));
        shared
    }

    /// Spares a message that runs later from waiting for compute that is queued meanwhile.
    pub(crate) fn mark(&self) {
        *lock(&self.mark) = Some(self.stream.mark_outside_capture());
    }

    pub(crate) fn zero(&self) -> Result<()> {
        self.stream.zero(self.span())
    }

    /// The event after which the data may be used. A capture is refused as invalid input.
    pub(crate) fn readiness(&self) -> Result<Event> {
        self.take_mark().unwrap_or_else(|| self.stream.mark_outside_capture())
    }

    pub(crate) fn take_mark(&self) -> Option<Result<Event>> {
        lock(&self.mark).take()
    }
}

impl<T: Element> DeviceSlice<T> {
    fn new(stream: &Stream, address: u64, bytes: usize, owner: Owner) -> Self {
        let region =
            Region { address, bytes, stream: stream.clone(), mark: Mutex::new(None), owner };
        Self { region, element: PhantomData }
    }

    fn owning(stream: &Stream, memory: Allocation) -> Self {
        let Span { address, bytes, .. } = memory.span();
        Self::new(stream, address, bytes, shared(memory))
    }

    /// Allocates `len` zeros on the stream's GPU.
    ///
    /// # Errors
    /// If there is no free memory, or the driver fails.
    pub fn zeros(stream: &Stream, len: usize) -> Result<Self> {
        let memory = Allocation::new(stream.device(), len.saturating_mul(size_of::<T>()))?;
        stream.zero(memory.span())?;
        Ok(Self::owning(stream, memory))
    }

    /// Copies `values` to the stream's GPU.
    ///
    /// # Errors
    /// As for [`zeros`](Self::zeros).
    pub fn from_host(stream: &Stream, values: &[T]) -> Result<Self> {
        let memory = Allocation::new(stream.device(), size_of_val(values))?;
        let mut slice = Self::owning(stream, memory);
        slice.copy_from_host(values)?;
        Ok(slice)
    }

    /// Borrows foreign memory, such as a PyTorch tensor's. It is never freed, but `owner` is dropped.
    ///
    /// # Safety
    /// For as long as `owner` lives, `address` must be that of `len` aligned elements on the
    /// stream's GPU. Nothing may write them while a call reads them, or touch them while one writes.
    pub unsafe fn from_raw_parts(
        stream: &Stream,
        address: u64,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self::new(stream, address, len * size_of::<T>(), shared(owner))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.region.bytes / size_of::<T>()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The `CUdeviceptr`, for launching work of your own.
    pub fn address(&self) -> u64 {
        self.region.address
    }

    /// The compute stream.
    pub fn stream(&self) -> &Stream {
        &self.region.stream
    }

    /// Changes the compute stream. The new one waits for what the old one has queued.
    ///
    /// # Errors
    /// If the stream is another GPU's, or the driver fails.
    pub fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        let old = self.stream().device();
        let new = stream.device();
        if old.ordinal() != new.ordinal() {
            return Err(Error::invalid(format!("the stream is on {new:?}: expected {old:?}")));
        }
        stream.follow(self.stream())?;
        self.region.stream = stream.clone();
        Ok(())
    }

    /// Keeps the first `len` elements, and gives the rest. The memory lives as long as either part.
    ///
    /// # Errors
    /// If there are fewer.
    pub fn split_off(&mut self, len: usize) -> Result<Self> {
        if len > self.len() {
            let most = self.len();
            return Err(Error::invalid(format!(
                "cannot keep {len} elements: expected at most {most}"
            )));
        }
        let kept = len * size_of::<T>();
        let rest = std::mem::replace(&mut self.region.bytes, kept) - kept;
        Ok(Self::new(self.stream(), self.address() + kept as u64, rest, self.region.owner.clone()))
    }

    /// Overwrites the elements, after what the stream has queued, and waits for that.
    ///
    /// # Errors
    /// If the lengths differ, or the driver fails.
    pub fn copy_from_host(&mut self, values: &[T]) -> Result<()> {
        if values.len() != self.len() {
            let given = values.len();
            let len = self.len();
            return Err(Error::invalid(format!("there are {given} values: expected {len}")));
        }
        // SAFETY: the lengths are equal, and the copy ends before the borrow does.
        unsafe { self.stream().upload(self.region.span(), values.as_ptr().cast()) }?;
        self.stream().synchronize()
    }

    /// Copies the elements to the host, after what the stream has queued.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::default(); self.len()];
        let bytes = Bytes::new(&mut values);
        // SAFETY: the lengths are equal, and the copy ends before the borrow does.
        unsafe { self.stream().download(bytes.0.as_mut_ptr(), self.region.span()) }?;
        self.stream().synchronize()?;
        drop(bytes);
        Ok(values)
    }
}

impl<T: Element> fmt::Debug for DeviceSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × {} on {:?}", self.len(), T::DTYPE, self.stream())
    }
}
