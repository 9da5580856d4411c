//! Sockets that a forked child does not keep: it would hide its parent's death, and hold its ports.
#![allow(unsafe_code)]

use crate::{error::Error, sync::lock};
use socket2::Socket;
use std::{
    cell::RefCell,
    collections::BTreeSet,
    io,
    mem::ManuallyDrop,
    ops::Deref,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    sync::{
        Mutex, MutexGuard, Once,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

type Open = MutexGuard<'static, BTreeSet<RawFd>>;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
/// How many forks lead to this process.
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local!(static FORKING: RefCell<Option<Open>> = const { RefCell::new(None) });

fn open() -> Open {
    lock(&OPEN)
}

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|held| held.replace(Some(open())));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    let Ok(Some(open)) = FORKING.try_with(RefCell::take) else { return };
    // SAFETY: these calls are safe after a fork. Each number stays open, for its owner to close.
    unsafe {
        let nothing = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        open.iter().for_each(|&socket| _ = libc::dup3(nothing, socket, libc::O_CLOEXEC));
        libc::close(nothing);
    }
}

fn watch_forks() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handlers only do what is safe around a fork.
        _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) }
    });
}

/// The process in which something was made. A forked child has its memory, but not its threads.
#[derive(Clone, Copy)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        watch_forks();
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_here(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    #[inline]
    pub(crate) fn check(self) -> Result<(), Error> {
        if self.is_here() {
            return Ok(());
        }
        Err(Error::invalid("this context belongs to the process that this one was forked from"))
    }
}

pub(crate) struct Descriptor(ManuallyDrop<Socket>);

impl Descriptor {
    /// No fork can come between `make`, which must not block, and the listing of its socket.
    pub(crate) fn new(make: impl FnOnce() -> io::Result<Socket>) -> io::Result<Self> {
        watch_forks();
        let mut open = open();
        let socket = make()?;
        open.insert(socket.as_raw_fd());
        Ok(Self(ManuallyDrop::new(socket)))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut open = open();
        open.remove(&self.as_raw_fd());
        // SAFETY: the socket is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

impl Deref for Descriptor {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.0
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
