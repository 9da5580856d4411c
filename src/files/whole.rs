//! Writes a file so that, after any crash, its path holds the old one or the whole new one.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Where `path` is put together. It is always the same, so that what a kill leaves is used again.
pub(crate) fn partial_path(path: &Path) -> io::Result<PathBuf> {
    let name = path.file_name().ok_or_else(|| io::Error::other("the path ends in no name"))?;
    Ok(path.with_file_name(OsString::from_iter([".".as_ref(), name, ".partial".as_ref()])))
}

pub(crate) fn replace(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let (partial, folder) = (partial_path(path)?, folder_of(path));
    fs::create_dir_all(folder)?;
    let file = File::options().write(true).create(true).truncate(false).open(&partial)?;
    // Some network file systems have no locks.
    if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
        return Err(io::Error::other("another process is writing it"));
    }
    let written = (file.set_len(0).and_then(|()| write(&file)))
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::rename(&partial, path));
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written.and_then(|()| File::open(folder)?.sync_all())
}
