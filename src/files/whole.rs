//! Writes a file or a folder so that, after any crash, its path holds the old one or the whole new one.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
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
    let open =
        |partial: &Path| File::options().write(true).create(true).truncate(false).open(partial);
    let fill = |file: &File, _: &Path| file.set_len(0).and_then(|()| write(file));
    put(path, open, fill, |partial| fs::remove_file(partial))
}

/// Any folder at `path` must be empty. `write` must sync what it makes. After a failure, the folders
/// that were made to hold `path` are removed too.
pub(crate) fn replace_folder(
    path: &Path,
    write: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let open = |partial: &Path| fs::create_dir_all(partial).and_then(|()| File::open(partial));
    let fill = |_: &File, partial: &Path| {
        for left in fs::read_dir(partial)? {
            let (kind, path) = left.and_then(|left| Ok((left.file_type()?, left.path())))?;
            if kind.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
        }
        write(partial)
    };
    let new: Vec<_> = path.ancestors().skip(1).take_while(|folder| !folder.exists()).collect();
    let written = put(path, open, fill, |partial| fs::remove_dir_all(partial));
    if written.is_err() {
        for folder in new {
            // It stays if another process has put something in it.
            let _ = fs::remove_dir(folder);
        }
    }
    written
}

fn put(
    path: &Path,
    open: impl FnOnce(&Path) -> io::Result<File>,
    fill: impl FnOnce(&File, &Path) -> io::Result<()>,
    remove: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let partial = partial_path(path)?;
    let folder = folder_of(path);
    // What it leads to would be emptied.
    if partial.is_symlink() {
        return Err(io::Error::other(format!("the link {partial:?} is in the way")));
    }
    fs::create_dir_all(folder)?;
    let held = open(&partial)?;
    // Some network file systems have no locks. The last holder may have just moved it into place.
    let is_held = matches!(held.try_lock(), Err(fs::TryLockError::WouldBlock));
    if is_held || partial.metadata().map(|now| now.ino()).ok() != Some(held.metadata()?.ino()) {
        return Err(io::Error::other("another process is writing it"));
    }
    if let Ok(old) = path.metadata()
        && old.is_dir() == partial.is_dir()
        && !old.permissions().readonly()
    {
        // Not every file system keeps them.
        let _ = held.set_permissions(old.permissions());
    }
    let written = fill(&held, &partial)
        .and_then(|()| held.sync_all())
        .and_then(|()| fs::rename(&partial, path));
    if written.is_err() {
        let _ = remove(&partial);
    }
    written.and_then(|()| File::open(folder)?.sync_all())
}
