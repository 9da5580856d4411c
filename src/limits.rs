//! The limits that `ulimit` sets on this process: its open files, and the size of a file.

use rustix::{
    event::{EventfdFlags, eventfd},
    process::{Resource, getrlimit, setrlimit},
};
use std::{io, os::fd::OwnedFd};

/// Follows the name of a rank.
pub(crate) const OUT_OF_FILES: &str = "it has too many open files: raise `ulimit -n`";

pub(crate) fn is_out_of_files(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// A descriptor that only holds a place. Returns `None` if there is no place left.
pub(crate) fn spare_descriptor() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}

/// How many more files this process may open.
pub(crate) fn free_descriptors() -> u64 {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    match std::fs::read_dir("/proc/self/fd") {
        // The listing includes its own descriptor.
        Ok(open) => limit.saturating_sub((open.count() as u64).saturating_sub(1)),
        Err(cause) if is_out_of_files(&cause) => 0,
        Err(_) => limit,
    }
}

/// Raises the soft limit until so many more files can be opened, as far as the hard limit allows.
pub(crate) fn make_room_for(files: u64) {
    let mut limit = getrlimit(Resource::Nofile);
    let missing = files.saturating_sub(free_descriptors());
    if let Some(current) = limit.current.filter(|_| missing > 0) {
        limit.current = Some((current + missing).min(limit.maximum.unwrap_or(u64::MAX)));
        // If this fails, the call that runs out of descriptors says so.
        let _ = setrlimit(Resource::Nofile, limit);
    }
}

/// The most bytes that a file may have. Shared memory counts as a file.
pub(crate) fn file_size_limit() -> Option<u64> {
    getrlimit(Resource::Fsize).current
}

/// Call this before a file grows: past the limit, the kernel would kill the process with `SIGXFSZ`.
pub(crate) fn check_file_size(bytes: u64) -> io::Result<()> {
    let Some(limit) = file_size_limit().filter(|&limit| bytes > limit) else { return Ok(()) };
    let problem = format!(
        "File too large: it takes {bytes} bytes, and the file size limit (`ulimit -f`) is {limit}"
    );
    Err(io::Error::new(io::ErrorKind::FileTooLarge, problem))
}
