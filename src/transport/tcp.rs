//! [`Link`] over TCP: a signature, then the payload, moved straight to and from the caller's memory.
//!
//! Exactly a frame is read at a time, and nothing else is ever sent. A socket therefore holds no
//! unread byte when a rank exits, which would reset it and drop that rank's last frames.

use super::traffic::{Peers, Stall, Stream, Traffic};
use crate::{
    collectives::{Fault, Link, Signature, Step, Trouble},
    topology::Rank,
};
use bytemuck::{bytes_of, bytes_of_mut};
use rustix::{
    event::PollFlags,
    io::Errno,
    net::{RecvFlags, SendFlags, recvmsg, sendmsg},
};
use std::{
    cell::Cell,
    io::{IoSlice, IoSliceMut},
    task::{Poll, ready},
};

const HEADER: usize = size_of::<Signature>();

impl<P: Peers> Traffic<P> {
    /// Counts what a system call moved. Ready means that the whole frame has.
    fn advance(
        &self,
        (peer, readiness): (Rank, PollFlags),
        done: &Cell<usize>,
        len: usize,
        moved: Result<usize, Errno>,
    ) -> Step {
        match moved {
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(cause @ (Errno::NOMEM | Errno::NOBUFS)) => {
                return Poll::Ready(
                    Err(Trouble::Local(format!("a socket failed: {cause}")).into()),
                );
            }
            Ok(0) | Err(_) => return Poll::Ready(Err(Trouble::Closed(peer).into())),
            Ok(bytes) => {
                self.moved.set(true);
                done.set((done.get() + bytes) % (HEADER + len));
                if done.get() == 0 {
                    let meters = self.peers.meters(peer);
                    let meter =
                        if readiness == PollFlags::OUT { &meters.sent } else { &meters.received };
                    meter.add(len);
                    return Poll::Ready(Ok(()));
                }
            }
        }
        self.stall(Stall::Socket(peer, readiness))
    }
}

impl<P: Peers> Link for Traffic<P> {
    async fn timed(
        &self,
        stage: &'static str,
        work: impl Future<Output = Result<(), Fault>>,
    ) -> Result<(), Fault> {
        let start = self.peers.stage_start();
        work.await?;
        start.into_iter().for_each(|start| self.peers.stage_end(stage, start));
        Ok(())
    }

    fn send(&self, to: Rank, frame: &[u8]) -> Step {
        let Stream { socket, sent, .. } = ready!(self.stream(to));
        let header = self.call.get();
        let rest = [
            IoSlice::new(&bytes_of(&header)[sent.get().min(HEADER)..]),
            IoSlice::new(&frame[sent.get().saturating_sub(HEADER)..]),
        ];
        let moved = sendmsg(socket, &rest, &mut Default::default(), SendFlags::NOSIGNAL);
        self.advance((to, PollFlags::OUT), sent, frame.len(), moved)
    }

    fn recv(&self, from: Rank, frame: &mut [u8]) -> Step {
        let Stream { socket, received, header, .. } = ready!(self.stream(from));
        let (mut theirs, before, len) = (header.get(), received.get(), frame.len());
        let mut rest = [
            IoSliceMut::new(&mut bytes_of_mut(&mut theirs)[before.min(HEADER)..]),
            IoSliceMut::new(&mut frame[before.saturating_sub(HEADER)..]),
        ];
        let moved = recvmsg(socket, &mut rest, &mut Default::default(), RecvFlags::empty());
        let moved = moved.map(|message| message.bytes);
        header.set(theirs);
        if before + moved.unwrap_or(0) >= HEADER {
            self.check(from, theirs)?;
        }
        self.advance((from, PollFlags::IN), received, len, moved)
    }
}
