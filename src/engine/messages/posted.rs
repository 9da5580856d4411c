//! A transfer that one future looks after, and that is lent its bytes by that future.
#![allow(unsafe_code)]

use super::{
    state::Outgoing,
    table::Table,
    transfer::{Counterpart, Half, Transfer, TransferId, Window},
};
use crate::{
    element::{Bytes, DType},
    engine::poll::until,
    sync::lock,
    topology::ProcessId,
};
use std::{cell::Cell, future::poll_fn, sync::Mutex, task::Poll};

/// Dropping it removes the transfer, so that nothing touches its buffers any more.
pub(crate) struct Posted<'a> {
    table: &'a Mutex<Table>,
    pub id: TransferId,
    is_removed: Cell<bool>,
}

/// Takes a window back.
struct Loan<'a>(&'a Posted<'a>, Half);

impl<'a> Posted<'a> {
    #[inline]
    pub fn new(table: &'a Mutex<Table>, id: TransferId) -> Self {
        Self { table, id, is_removed: Cell::new(false) }
    }

    /// For a caller that holds the table's lock.
    #[inline]
    pub fn remove_from(&self, table: &mut Table) -> Transfer {
        self.is_removed.set(true);
        table.remove(self.id)
    }

    fn holds(&self, condition: impl Fn(&Transfer) -> bool) -> impl Future<Output = ()> {
        until(move || condition(lock(self.table).transfer(self.id)))
    }

    /// Waits until one half has met its other end, and returns that.
    pub async fn matched(&self, half: Half) -> (ProcessId, Counterpart) {
        poll_fn(|_| {
            let mut table = lock(self.table);
            let Transfer { send, receive, .. } = table.transfer(self.id);
            let other = match half {
                Half::Send => {
                    send.as_ref().and_then(|s| s.receive.map(|_| (s.peer, s.counterpart)))
                }
                Half::Receive => {
                    receive.as_ref().and_then(|r| r.send.and(r.peer).zip(Some(r.counterpart)))
                }
            };
            other.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Ends a half whose `bytes` have gone another way. One byte stands for them, and passes only once
    /// both ends have come here.
    pub async fn confirm(&self, half: Half, bytes: usize) {
        let last = bytes - 1;
        match (half, &mut *lock(self.table).transfer(self.id)) {
            (Half::Send, Transfer { send: Some(send), .. }) => send.sent = last,
            (Half::Receive, Transfer { receive: Some(receive), .. }) => receive.received = last,
            _ => {}
        }
        match half {
            Half::Send => self.send(last, &[0]).await,
            Half::Receive => self.receive(last, &mut [0]).await,
        }
    }

    /// Sends the message's next bytes, which start at `start`.
    pub async fn send(&self, start: usize, bytes: &[u8]) {
        let _loan = Loan(self, Half::Send);
        {
            let state = &mut lock(self.table).state;
            if let Some(send) = &mut state.transfers[self.id].send {
                // SAFETY: the loan takes the window back before the borrow ends.
                send.window = Some(Window { start, bytes: unsafe { &*std::ptr::from_ref(bytes) } });
            }
            state.advance(self.id, Half::Send);
        }
        let end = start + bytes.len();
        self.holds(|transfer| transfer.send.as_ref().is_some_and(|send| send.sent == end)).await;
    }

    /// Fills `bytes` with the message's next, which start at `start`. It must have been matched.
    pub async fn receive(&self, start: usize, bytes: &mut [u8]) {
        let _loan = Loan(self, Half::Receive);
        let end = start + bytes.len();
        {
            let state = &mut lock(self.table).state;
            if let Some(receive) = &mut state.transfers[self.id].receive
                && let Some(peer) = receive.peer
            {
                // SAFETY: as above.
                let bytes = Bytes::of(DType::U8, unsafe { &mut *std::ptr::from_mut(bytes) });
                receive.window = Some(Window { start, bytes });
                state.activate(peer).outbox.push_back(Outgoing::Credit(self.id));
            }
            state.park(self.id, None);
        }
        self.holds(|transfer| transfer.receive.as_ref().is_some_and(|r| r.received == end)).await;
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut table = lock(self.0.table);
        let transfer = table.transfer(self.0.id);
        match (self.1, &mut transfer.send, &mut transfer.receive) {
            (Half::Send, Some(send), _) => send.window = None,
            (Half::Receive, _, Some(receive)) => receive.window = None,
            _ => {}
        }
    }
}

impl Drop for Posted<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_removed.get() {
            lock(self.table).remove(self.id);
        }
    }
}
