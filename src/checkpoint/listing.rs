//! What a source folder holds. Links are followed, so that the target stands on its own.

use super::{
    errors::{bad, unreadable},
    output::{Output, Part},
};
use crate::{Result, files::folder_of};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Metadata, Permissions},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

const MAX_ENTRIES: usize = 1 << 20;

/// Its paths are inside the source.
#[derive(Default)]
pub(super) struct Listing {
    /// The source, or the folder that it is in if it is a file.
    pub source: PathBuf,
    /// The name of the source, if it is a file. Only the files that are asked for are then listed.
    pub single: Option<String>,
    /// Each before those in it.
    pub folders: Vec<PathBuf>,
    /// Those that lead nowhere, each with where it points.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Those of the last file taken, which new files get.
    pub permissions: Option<Permissions>,
    /// The files and folders that the target does not get, each with the reason.
    pub left_out: Vec<(PathBuf, &'static str)>,
    /// The files that a format rewrites.
    pub taken: BTreeSet<String>,
    files: BTreeMap<PathBuf, Metadata>,
}

/// What a format makes of a source.
pub(super) struct Found {
    /// What it is, in a line, and then a line for each split tensor.
    pub description: Vec<String>,
    pub outputs: Vec<Output>,
}

impl Listing {
    pub fn of(source: &Path) -> Result<Self> {
        let mut listing = Self { source: source.into(), ..Self::default() };
        let root = source.metadata().map_err(unreadable(source))?;
        if !root.is_dir() {
            let name = source.file_name().unwrap_or_default().to_string_lossy();
            listing.source = folder_of(source).into();
            listing.single = Some(name.into());
            return Ok(listing);
        }
        listing.walk(Path::new(""), &mut vec![(root.dev(), root.ino())])?;
        Ok(listing)
    }

    fn walk(&mut self, folder: &Path, ancestors: &mut Vec<(u64, u64)>) -> Result<()> {
        let full = self.source.join(folder);
        for entry in fs::read_dir(&full).map_err(unreadable(&full))? {
            let entry = entry.map_err(unreadable(&full))?;
            let inside = folder.join(entry.file_name());
            let path = entry.path();
            if let (Ok(false), Ok(place)) = (path.try_exists(), path.read_link()) {
                self.links.push((inside, place));
                continue;
            }
            let kind = path.metadata().map_err(unreadable(&path))?;
            if self.files.len() + self.folders.len() == MAX_ENTRIES {
                return Err(bad(&self.source, format!("it holds over {MAX_ENTRIES} files")));
            } else if kind.is_file() {
                self.files.insert(inside, kind);
            } else if !kind.is_dir() {
                return Err(bad(&path, "it is neither a file nor a folder"));
            } else if ancestors.contains(&(kind.dev(), kind.ino())) {
                return Err(bad(&path, "it links to a folder that it is in"));
            } else {
                self.folders.push(inside.clone());
                ancestors.push((kind.dev(), kind.ino()));
                self.walk(&inside, ancestors)?;
                ancestors.pop();
            }
        }
        Ok(())
    }

    /// The names of the files at the top that nobody has taken.
    pub fn names(&self) -> Vec<String> {
        let names = self.files.keys().filter_map(|path| path.to_str());
        names.filter(|name| !name.contains('/')).map(String::from).collect()
    }

    /// Where the source is a file, lists one that lies beside it, if there is one of that name.
    pub fn include(&mut self, name: &str) {
        if self.single.is_some()
            && let Ok(kind) = self.source.join(name).metadata()
            && kind.is_file()
        {
            self.files.insert(name.into(), kind);
        }
    }

    /// The paths of the files that nobody has taken, at any depth.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.keys()
    }

    /// The paths of all that would be copied: files, folders and links that lead nowhere.
    pub fn entries(&self) -> impl Iterator<Item = &PathBuf> {
        self.paths().chain(&self.folders).chain(self.links.iter().map(|(link, _)| link))
    }

    /// Keeps a file, or a folder with all that is in it, out of the target.
    pub fn leave_out(&mut self, path: &Path, reason: &'static str) {
        self.files.retain(|file, _| !file.starts_with(path));
        self.folders.retain(|folder| !folder.starts_with(path));
        self.links.retain(|(link, _)| !link.starts_with(path));
        self.left_out.push((path.into(), reason));
    }

    /// Keeps a file from being copied. Gives its whole path, and its length.
    pub fn take(&mut self, name: &str) -> Result<(PathBuf, u64)> {
        let path = self.source.join(name);
        self.include(name);
        match self.files.remove(Path::new(name)) {
            Some(kind) => {
                self.permissions = Some(kind.permissions());
                self.taken.insert(name.into());
                Ok((path, kind.len()))
            }
            None => Err(match path.read_link() {
                Ok(place) => {
                    bad(&path, format!("it is missing: its link to {place:?} leads to no file"))
                }
                Err(_) => bad(&path, "it is missing"),
            }),
        }
    }

    /// A copy of each file that is left.
    pub fn copies(&self) -> Result<Vec<Output>> {
        let copy = |(inside, kind): (&PathBuf, &Metadata)| {
            let path = self.source.join(inside);
            File::open(&path).map_err(unreadable(&path))?;
            let parts = vec![Part::run(path.into(), 0, kind.len())];
            let mut output = Output::new(inside, parts);
            output.permissions = Some(kind.permissions());
            Ok(output)
        };
        self.files.iter().map(copy).collect()
    }
}
