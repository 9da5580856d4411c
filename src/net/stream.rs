//! A connection's reads and writes, in plain text or encrypted. None of them waits.
//!
//! They are inlined because each return that follows a system call is mispredicted.

use super::{ByteStream, Closed, Descriptor, Statistics, cipher::Cipher, tuning};
use crate::sync::lock;
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    net::{RecvFlags, SendFlags},
};
use snow::TransportState;
use std::{
    io::{self, IoSlice, IoSliceMut},
    net::Shutdown,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    sync::{Mutex, OnceLock},
};

pub(crate) struct DataStream {
    pub(super) socket: Descriptor,
    cipher: OnceLock<Box<Mutex<Cipher>>>,
}

impl DataStream {
    pub(crate) fn new(socket: Descriptor) -> Self {
        Self { socket, cipher: OnceLock::new() }
    }

    /// Encrypts all that follows, both ways.
    pub(super) fn encrypt(&self, keys: TransportState) {
        self.cipher.get_or_init(|| Box::new(Mutex::new(Cipher::new(keys))));
    }

    /// Two connected ends, which encrypt what passes between them.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn encrypt_pair(ends: [&Self; 2]) {
        ends.into_iter().zip(super::noise::pair()).for_each(|(end, keys)| end.encrypt(keys));
    }

    /// Both ends must call it, since it also keeps acknowledgements from being delayed for longer.
    pub(crate) fn suit_path(&self) {
        tuning::suit_path(&self.socket);
    }

    #[inline(always)]
    pub(super) fn try_write(&self, parts: &[IoSlice], end_record: bool) -> io::Result<usize> {
        match self.cipher.get() {
            None => self.send(parts, end_record),
            Some(cipher) => self.write_sealed(cipher, parts, end_record),
        }
    }

    #[inline(always)]
    pub(super) fn try_flush(&self) -> io::Result<()> {
        let Some(cipher) = self.cipher.get() else { return Ok(()) };
        lock(cipher).flush(|bytes| self.send(&[IoSlice::new(bytes)], false))
    }

    #[inline(always)]
    pub(super) fn try_read(&self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        match self.cipher.get() {
            None => self.receive(parts),
            Some(cipher) => self.read_sealed(cipher, parts),
        }
    }

    #[inline(never)]
    fn write_sealed(
        &self,
        cipher: &Mutex<Cipher>,
        parts: &[IoSlice],
        end_record: bool,
    ) -> io::Result<usize> {
        lock(cipher).write(parts, |bytes| self.send(&[IoSlice::new(bytes)], end_record))
    }

    #[inline(never)]
    fn read_sealed(&self, cipher: &Mutex<Cipher>, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        lock(cipher).read(parts, |room| self.receive(&mut [IoSliceMut::new(room)]))
    }

    /// The system call for a single part is slightly quicker.
    #[inline(always)]
    fn send(&self, parts: &[IoSlice], end_record: bool) -> io::Result<usize> {
        let flags =
            SendFlags::NOSIGNAL | if end_record { SendFlags::EOR } else { SendFlags::empty() };
        Ok(match parts {
            [only] => rustix::net::send(&self.socket, only, flags)?,
            _ => rustix::net::sendmsg(&self.socket, parts, &mut Default::default(), flags)?,
        })
    }

    #[inline(always)]
    fn receive(&self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let flags = RecvFlags::empty();
        Ok(match parts {
            [only] => rustix::net::recv(&self.socket, &mut **only, flags)?.0,
            _ => rustix::net::recvmsg(&self.socket, parts, &mut Default::default(), flags)?.bytes,
        })
    }

    fn bytes_in_socket(&self) -> usize {
        rustix::io::ioctl_fionread(&self.socket).unwrap_or(0) as usize
    }
}

#[inline]
fn is_passing(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

#[inline]
fn moved(result: io::Result<usize>) -> Result<usize, Closed> {
    match result {
        Err(cause) if is_passing(&cause) => Ok(0),
        Ok(0) | Err(_) => Err(Closed),
        Ok(bytes) => Ok(bytes),
    }
}

impl ByteStream for DataStream {
    #[inline(always)]
    fn write(&self, parts: &[IoSlice], end_record: bool) -> Result<usize, Closed> {
        moved(self.try_write(parts, end_record))
    }

    #[inline(always)]
    fn flush(&self) -> Result<bool, Closed> {
        match self.try_flush() {
            Ok(()) => Ok(true),
            Err(cause) if is_passing(&cause) => Ok(false),
            Err(_) => Err(Closed),
        }
    }

    #[inline(always)]
    fn read(&self, parts: &mut [IoSliceMut]) -> Result<usize, Closed> {
        let outcome = self.try_read(parts);
        // Whoever watches this connection, at either end, then hears that it has failed.
        if outcome.as_ref().is_err_and(|cause| !is_passing(cause)) {
            self.close();
        }
        moved(outcome)
    }

    /// No record is sure to open.
    fn available(&self) -> usize {
        if self.cipher.get().is_some() { 0 } else { self.bytes_in_socket() }
    }

    fn has_unread(&self) -> bool {
        self.has_buffered() || self.bytes_in_socket() > 0
    }

    fn has_buffered(&self) -> bool {
        self.cipher.get().is_some_and(|cipher| lock(cipher).has_unread())
    }

    fn finish(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn is_remote(&self) -> bool {
        let peer = self.socket.peer_addr().ok().and_then(|address| address.as_socket());
        peer.is_some_and(|address| !address.ip().to_canonical().is_loopback())
    }

    fn statistics(&self) -> Statistics {
        Statistics::of(&self.socket).unwrap_or_default()
    }

    fn limit_unsent(&self, bytes: Option<usize>) {
        let _ = self.socket.set_tcp_notsent_lowat(bytes.unwrap_or(0) as u32);
    }

    fn has_sent_all(&self) -> bool {
        if !tuning::has_unsent(&self.socket) {
            return true;
        }
        // A poll that finds no room is also what asks the kernel for the event.
        self.limit_unsent(Some(1));
        let sockets = &mut [PollFd::new(&self.socket, PollFlags::OUT)];
        rustix::event::poll(sockets, Some(&Timespec::default())) == Ok(1)
    }

    fn withstand_loss(&self) {
        tuning::withstand_loss(&self.socket);
    }

    /// If this machine's own queue refuses a packet while no other is on its way, no acknowledgement
    /// comes to prompt another try. The kernel then waits 200 ms or more, whatever the round trip.
    fn nudge(&self) -> bool {
        let Statistics { has_unsent, has_unacknowledged, .. } = self.statistics();
        if has_unsent && !has_unacknowledged {
            // Setting this option sends what is pending, although it is set already.
            let _ = self.socket.set_tcp_nodelay(true);
        }
        has_unsent
    }
}

impl AsFd for DataStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for DataStream {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
