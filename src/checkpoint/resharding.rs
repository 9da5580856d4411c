//! Checks a source and a target, and then writes the target beside its place and moves it there.

use super::{
    errors::{bad, unreadable},
    listing::{Found, Listing},
    output::Output,
    paddle, shard_folder,
    split::{MAX_RANKS, counted},
};
use crate::{
    Error, ErrorKind, Result,
    files::{folder_of, partial_path, replace_folder},
};
use std::{
    fmt,
    fs::{self, File},
    io,
    ops::ControlFlow,
    os::unix::fs::{MetadataExt, symlink},
    path::{Component, Path, PathBuf},
    sync::{
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
};

/// So that some files are copied while others wait for the disk.
const WRITERS: usize = 4;

/// A checked plan to rewrite a checkpoint for another number of ranks. It prints as what was found,
/// and what would be written.
///
/// The source is a folder of Paddle's with `meta.json`, or one of [`Shard`](crate::Shard)s. Its other
/// files are copied.
///
/// ```no_run
/// tierce::Resharding::new("trained-on-8", "for-6", 6)?.run()?;
/// # Ok::<(), tierce::Error>(())
/// ```
pub struct Resharding {
    source: PathBuf,
    target: PathBuf,
    ranks: usize,
    description: Vec<String>,
    folders: Vec<PathBuf>,
    links: Vec<(PathBuf, PathBuf)>,
    outputs: Vec<Output>,
}

fn is_pickle(name: &str) -> bool {
    let name = name.to_lowercase();
    let is_shard = name.starts_with("dist@") && name.contains(".pdparam");
    name == "meta.pickle" || name.ends_with(".pdparam") || is_shard
}

fn refuse_pickle(path: &Path) -> Error {
    bad(path, "it is of a pickled checkpoint: expected meta.json and Paddle's tensor files")
}

fn find(listing: &mut Listing, ranks: usize) -> Result<Found> {
    let names = listing.names();
    let source = listing.source.clone();
    let first = |is_one: fn(&str) -> bool| names.iter().find(|name| is_one(name));
    if let Some(name) = first(is_pickle) {
        return Err(refuse_pickle(&source.join(name)));
    }
    match (first(paddle::is_shard), first(shard_folder::is_shard)) {
        (Some(_), None) => paddle::plan(listing, ranks),
        (None, Some(_)) => shard_folder::plan(listing, ranks),
        (Some(one), Some(other)) => {
            Err(bad(&source, format!("it holds shards of two kinds, {one:?} and {other:?}")))
        }
        (None, None) => Err(match first(|name| name.ends_with(".pdparams")) {
            Some(name) => refuse_pickle(&source.join(name)),
            None => bad(
                &source,
                "its shards are missing: expected dist@softmax@rank@00000.w_0 or rank-00000.safetensors",
            ),
        }),
    }
}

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
fn check_target(listing: &Listing, target: &Path) -> Result<PathBuf> {
    let unusable = |cause| bad(target, format!("it cannot be the target: {cause}"));
    let real = resolve(target).map_err(unusable)?;
    let partial = partial_path(&real).map_err(unusable)?;
    for folder in [PathBuf::new()].iter().chain(&listing.folders) {
        let folder = listing.source.join(folder);
        let folder = folder.canonicalize().map_err(unreadable(&folder))?;
        if real.starts_with(&folder) || folder.starts_with(&partial) {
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

impl Resharding {
    /// Checks everything, and writes nothing.
    ///
    /// # Errors
    /// If a shard is missing, extra, truncated or unlike the others, if `ranks` would leave one with
    /// nothing, or if the target holds anything or lies in the source. The error names the file.
    pub fn new(source: impl AsRef<Path>, target: impl AsRef<Path>, ranks: usize) -> Result<Self> {
        let source = source.as_ref();
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(Error::invalid(format!(
                "there are {ranks} ranks: expected 1 to {MAX_RANKS}"
            )));
        }
        if source.is_file() && is_pickle(&source.file_name().unwrap_or_default().to_string_lossy())
        {
            return Err(refuse_pickle(source));
        }
        let mut listing = Listing::of(source)?;
        let target = check_target(&listing, target.as_ref())?;
        let Found { mut description, mut outputs } = find(&mut listing, ranks)?;
        if let Some(taken) = outputs.iter().find(|output| listing.folders.contains(&output.path)) {
            return Err(bad(&source.join(&taken.path), "it is a folder with a new shard's name"));
        }
        outputs.iter_mut().for_each(|output| output.permissions = listing.permissions.clone());
        let copies = listing.copies()?;
        description.push(format!("other files, which are copied: {}", copies.len()));
        outputs.extend(copies);
        let Listing { source, folders, links, .. } = listing;
        Ok(Self { source, target, ranks, description, folders, links, outputs })
    }

    /// The size of the target.
    pub fn bytes(&self) -> u64 {
        self.outputs.iter().map(Output::len).sum()
    }

    /// Writes the target, which appears whole or not at all. The source is only read.
    ///
    /// # Errors
    /// If a file cannot be read or written, as on a full disk.
    pub fn run(&self) -> Result<()> {
        self.run_with(|_| ControlFlow::Continue(()))
    }

    /// As [`run`](Self::run), and tells `progress` how many of the [`bytes`](Self::bytes) have been
    /// written. It may call the work off.
    pub fn run_with(&self, mut progress: impl FnMut(u64) -> ControlFlow<()>) -> Result<()> {
        let written = replace_folder(&self.target, |partial| {
            let needed = self.bytes();
            let disk = rustix::fs::statvfs(partial)?;
            let free = disk.f_bfree.saturating_mul(disk.f_frsize);
            // Some file systems report no size at all.
            if disk.f_blocks > 0 && free < needed {
                return Err(io::Error::other(format!(
                    "no space left on its disk: it takes {needed} bytes, and {free} are free"
                )));
            }
            self.folders.iter().try_for_each(|folder| fs::create_dir(partial.join(folder)))?;
            self.write_files(partial, &mut progress)?;
            self.links.iter().try_for_each(|(link, place)| symlink(place, partial.join(link)))?;
            self.folders.iter().try_for_each(|folder| File::open(partial.join(folder))?.sync_all())
        });
        written.map_err(|cause| match cause.kind() {
            io::ErrorKind::Interrupted => Error::new(
                ErrorKind::Aborted,
                vec![],
                format!("writing {:?} was called off", self.target),
            ),
            _ => Error::system(&format!("write {:?}", self.target), cause),
        })
    }

    fn write_files(
        &self,
        folder: &Path,
        progress: &mut dyn FnMut(u64) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let next = AtomicUsize::new(0);
        thread::scope(|scope| {
            // Once this thread has stopped listening, each writer's next report fails.
            let (tell, news) = mpsc::channel::<io::Result<u64>>();
            for tell in vec![tell; WRITERS] {
                let next = &next;
                thread::Builder::new().spawn_scoped(scope, move || {
                    let report =
                        |bytes| tell.send(Ok(bytes)).map_err(|_| io::Error::other("called off"));
                    while let Some(output) = self.outputs.get(next.fetch_add(1, Relaxed)) {
                        if let Err(cause) = report(0).and_then(|()| output.write(folder, &report)) {
                            let named = io::Error::other(format!("{:?}: {cause}", output.path));
                            return drop(tell.send(Err(named)));
                        }
                    }
                })?;
            }
            let mut done = 0;
            news.into_iter().try_for_each(|bytes| {
                done += bytes?;
                progress(done).continue_value().ok_or(io::ErrorKind::Interrupted.into())
            })
        })
    }
}

impl fmt::Display for Resharding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { source, target, ranks, description, outputs, .. } = self;
        writeln!(f, "{source:?} holds {}", description.join("\n  "))?;
        writeln!(f, "{target:?} gets {} bytes, for {}", self.bytes(), counted(*ranks))?;
        let line = |output: &Output| {
            writeln!(f, "{:>14}  {}", output.len(), output.path.to_string_lossy().escape_debug())
        };
        outputs.iter().try_for_each(line)
    }
}

impl fmt::Debug for Resharding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} to {:?}, for {} ranks", self.source, self.target, self.ranks)
    }
}
