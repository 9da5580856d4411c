//! A context's GPU, and the order between its stream and the caller's.

use super::context::HeterParallelContext;
use crate::{
    cuda::{CAPTURING, Device, Stream},
    error::{Error, Result},
};

fn refuse_capture(call: &str, stream: &Stream) -> Result<()> {
    if stream.is_capturing()? {
        Err(Error::invalid(format!("{call} has {CAPTURING}")))
    } else {
        Ok(())
    }
}

/// Each of these fails if there is no driver or no such GPU, or if the driver fails. The waits
/// refuse a stream that is capturing a CUDA graph.
impl HeterParallelContext {
    /// The GPU that this rank uses: that of [`Options::device`](crate::Options::device), or else
    /// that of the first device buffer passed, or else the local rank's, modulo the visible GPUs.
    pub fn device(&self) -> Result<Device> {
        Ok(self.inner.binding().stream(None)?.device().clone())
    }

    /// The stream on which this context's collectives begin and end. Once a program has asked for it,
    /// or has called [`wait_compute`](Self::wait_compute), they no longer overlap each other.
    pub fn comm_stream(&self) -> Result<Stream> {
        self.inner.expose_stream(None)
    }

    /// Makes the communication stream wait, on the device, for what `compute` has queued. Every
    /// call does so by itself for its buffers' own streams.
    pub fn wait_compute(&self, compute: &Stream) -> Result<()> {
        refuse_capture("wait_compute", compute)?;
        self.inner.expose_stream(Some(compute.device()))?.follow(compute)
    }

    /// Makes `compute` wait, on the device, for every collective started so far. It blocks only
    /// for those on the host, and while a node is making its communicator. It fails if one has failed.
    ///
    /// If the last of them fails later, `compute` stays behind it until its handle, or any other
    /// call on this context, has given the error. Where none has within five seconds, the process
    /// ends with the diagnosis. So to survive a lost rank, wait for the handle before the stream.
    pub fn wait_comm(&self, compute: &Stream) -> Result<()> {
        refuse_capture("wait_comm", compute)?;
        self.inner.order_before(compute)
    }

    /// Blocks until `compute` has done all that it has queued.
    pub fn synchronize_compute(&self, compute: &Stream) -> Result<()> {
        refuse_capture("synchronize_compute", compute)?;
        compute.synchronize()
    }
}
