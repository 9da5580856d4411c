//! Carries a message between a device and its transfer, a bounce buffer's worth at a time.

use crate::{
    cuda::{BounceBuffer, BounceBuffers, Loan, Region, Span},
    engine::{
        messages::Posted,
        poll::{both, retry},
    },
    error::Result,
    op::{Buffers, Fault},
    transport::Pace,
};
use std::task::Poll;

/// `buffers` are those of the message that lie on a device.
pub(crate) async fn carry(
    posted: &Posted<'_>,
    buffers: &Buffers<'_>,
    pool: &BounceBuffers,
    pace: &Pace,
) -> Result<(), Fault> {
    let carrier = Carrier { posted, pool, pace };
    let input = buffers.input.and_then(|input| input.device);
    let output = buffers.output.as_ref().and_then(|output| output.device);
    both(carrier.send(input), carrier.receive(output)).await
}

struct Carrier<'a> {
    posted: &'a Posted<'a>,
    pool: &'a BounceBuffers,
    pace: &'a Pace,
}

/// Each stretch of the message, and where it starts.
fn stretches<'a>(loan: &'a Loan) -> impl Iterator<Item = (usize, Span<'a>)> {
    loan.spans().flat_map(|span| {
        let starts = (0..span.bytes).step_by(BounceBuffer::BYTES);
        starts.map(move |start| {
            (start, span.slice(start..span.bytes.min(start + BounceBuffer::BYTES)))
        })
    })
}

impl Carrier<'_> {
    async fn wait(&self, mut is_done: impl FnMut() -> Result<bool>) -> Result<(), Fault> {
        retry(|| {
            if is_done()? {
                self.pace.note_activity();
                return Poll::Ready(Ok(()));
            }
            self.pace.retry_soon();
            Poll::Pending
        })
        .await
    }

    /// A bounce buffer is taken only once the other end is there, so waiting messages hold none.
    async fn prepare(&self, region: &Region, matched: impl Future) -> Result<BounceBuffer, Fault> {
        let ready = region.readiness()?;
        matched.await;
        self.wait(|| ready.is_complete()).await?;
        Ok(self.pool.take(region.stream.device())?)
    }

    async fn send(&self, region: Option<&Region>) -> Result<(), Fault> {
        let Some(region) = region else { return Ok(()) };
        let mut bounce = self.prepare(region, self.posted.cleared()).await?;
        let loan = Loan::new([region], &[&bounce.stream]);
        for (start, stretch) in stretches(&loan) {
            let mut staging = bounce.memory.begin();
            staging.download(
                &bounce.stream,
                stretch,
                [(0..stretch.bytes, 0)].into_iter(),
                stretch.bytes,
            )?;
            self.wait(|| staging.has_landed(stretch.bytes)).await?;
            self.posted.send(start, staging.lend().1).await;
        }
        loan.end();
        self.pool.put_back(bounce);
        Ok(())
    }

    async fn receive(&self, region: Option<&Region>) -> Result<(), Fault> {
        let Some(region) = region else { return Ok(()) };
        let mut bounce = self.prepare(region, self.posted.matched()).await?;
        let loan = Loan::new([region], &[&bounce.stream]);
        for (start, stretch) in stretches(&loan) {
            let mut staging = bounce.memory.begin();
            staging.claim(stretch.bytes);
            self.wait(|| staging.has_landed(stretch.bytes)).await?;
            self.posted.receive(start, staging.lend().1).await;
            let whole = [(0..stretch.bytes, 0)].into_iter();
            let uploaded = staging.upload(&bounce.stream, stretch, whole, stretch.bytes)?;
            self.wait(|| uploaded.is_complete()).await?;
        }
        loan.end();
        self.pool.put_back(bounce);
        Ok(())
    }
}
