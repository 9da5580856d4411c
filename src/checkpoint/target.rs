//! Checks that a target can be written, and that writing it leaves the source alone.

use super::{
    errors::{bad, unreadable},
    listing::Listing,
};
use crate::{
    Result,
    files::{folder_of, partial_path},
};
use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

/// Resolves the links in a path that may not exist yet.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut whole = PathBuf::new();
    for part in std::path::absolute(path)?.components() {
        match part {
            Component::ParentDir => drop(whole.pop()),
            part => whole.push(part),
        }
        match whole.symlink_metadata() {
            Ok(_) => whole = whole.canonicalize()?,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(whole)
}

/// Gives the target's real path.
pub(super) fn check_target(listing: &Listing, target: &Path) -> Result<PathBuf> {
    let unusable = |cause| bad(target, format!("it cannot be the target: {cause}"));
    let real = resolve(target).map_err(unusable)?;
    let partial = partial_path(&real).map_err(unusable)?;
    for folder in [PathBuf::new()].iter().chain(&listing.folders) {
        let folder = listing.source.join(folder);
        let folder = folder.canonicalize().map_err(unreadable(&folder))?;
        // A source that is a file may have its target beside it.
        let is_inside = listing.single.is_none() && real.starts_with(&folder);
        if is_inside || folder.starts_with(&partial) {
            return Err(bad(target, "it overlaps the source, which must not change"));
        }
    }
    if real.exists() {
        if fs::read_dir(&real).map_err(unusable)?.next().is_some() {
            return Err(bad(target, "it is not empty: expected a new folder, or an empty one"));
        }
        let device = |path: &Path| path.metadata().map(|kind| kind.dev()).map_err(unusable);
        if device(&real)? != device(folder_of(&real))? {
            return Err(bad(target, "it is a mount point: expected a folder inside one"));
        }
        // The shell would be left in the folder that was replaced.
        if std::env::current_dir().is_ok_and(|here| here == real) {
            return Err(bad(target, "it is the working directory: expected another folder"));
        }
    }
    let nearest = real.ancestors().skip(1).find(|folder| folder.exists()).unwrap_or(&real);
    rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK)
        .map_err(|cause| bad(nearest, format!("the target cannot be made in it: {cause}")))?;
    Ok(real)
}
