//! What a source folder holds. Links are followed, so that the target stands on its own.

use super::{
    errors::{bad, unreadable},
    output::{Output, Part},
};
use crate::Result;
use std::{
    collections::BTreeMap,
    fs::{self, File, Metadata, Permissions},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

const MAX_ENTRIES: usize = 1 << 20;

/// Its paths are inside the source.
#[derive(Default)]
pub(super) struct Listing {
    pub source: PathBuf,
    /// Each before those in it.
    pub folders: Vec<PathBuf>,
    /// Those that lead nowhere, each with where it points.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Those of the last file taken, which new files get.
    pub permissions: Option<Permissions>,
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
            return Err(bad(source, "it is no folder: expected the folder of a checkpoint"));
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

    /// Keeps a file from being copied. Gives its whole path, and its length.
    pub fn take(&mut self, name: &str) -> Result<(PathBuf, u64)> {
        let path = self.source.join(name);
        match self.files.remove(Path::new(name)) {
            Some(kind) => {
                self.permissions = Some(kind.permissions());
                Ok((path, kind.len()))
            }
            None => Err(bad(&path, "it is missing")),
        }
    }

    /// A copy of each file that is left.
    pub fn copies(&self) -> Result<Vec<Output>> {
        let copy = |(inside, kind): (&PathBuf, &Metadata)| {
            let path = self.source.join(inside);
            File::open(&path).map_err(unreadable(&path))?;
            let parts = vec![Part::run(path.into(), 0, kind.len())];
            Ok(Output { path: inside.clone(), parts, permissions: Some(kind.permissions()) })
        };
        self.files.iter().map(copy).collect()
    }
}
