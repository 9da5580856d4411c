//! Carries a message between a device and its transfer, a bounce buffer's worth at a time. Nothing of
//! it ever waits on the device, so its thread calls the driver, and no stream can follow it.

use crate::{
    cuda::{BounceBuffer, BounceBuffers, Loan, Region, Span},
    engine::{messages::Posted, poll::retry},
    error::Result,
    op::Fault,
    transport::Pace,
};
use std::task::Poll;

/// For a message that has been matched, so that those which wait hold no bounce buffer.
pub(super) struct Bouncer<'a> {
    pub posted: &'a Posted<'a>,
    pub pool: &'a BounceBuffers,
    pub pace: &'a Pace,
}

/// Each stretch of the message, and where it starts.
fn stretches<'a>(loan: &'a Loan) -> impl Iterator<Item = (usize, Span<'a>)> {
    let span = loan.span();
    let starts = (0..span.bytes).step_by(BounceBuffer::BYTES);
    starts.map(move |start| (start, span.slice(start..span.bytes.min(start + BounceBuffer::BYTES))))
}

impl Bouncer<'_> {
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

    async fn prepare(&self, region: &Region) -> Result<BounceBuffer, Fault> {
        let ready = region.readiness()?;
        self.wait(|| ready.is_complete()).await?;
        Ok(self.pool.take(region.stream.device())?)
    }

    pub async fn send(&self, region: &Region) -> Result<(), Fault> {
        let mut bounce = self.prepare(region).await?;
        let loan = Loan::new(region, &bounce.stream);
        for (start, stretch) in stretches(&loan) {
            bounce.download(stretch)?;
            self.wait(|| bounce.is_idle()).await?;
            self.posted.send(start, bounce.lend(stretch.bytes)).await;
        }
        loan.end();
        self.pool.put_back(bounce);
        Ok(())
    }

    pub async fn receive(&self, region: &Region) -> Result<(), Fault> {
        let mut bounce = self.prepare(region).await?;
        let loan = Loan::new(region, &bounce.stream);
        for (start, stretch) in stretches(&loan) {
            self.posted.receive(start, bounce.lend(stretch.bytes)).await;
            bounce.upload(stretch)?;
            self.wait(|| bounce.is_idle()).await?;
        }
        loan.end();
        self.pool.put_back(bounce);
        Ok(())
    }
}
