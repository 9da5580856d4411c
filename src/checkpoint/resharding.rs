//! Checks a source and a target, and then writes the target beside its place and moves it there.

use super::{
    errors::bad,
    formats::{self, Request},
    listing::{Found, Listing},
    options::ReshardOptions,
    output::Output,
    split::{MAX_RANKS, counted},
    stale::leave_out_lists,
    target::check_target,
};
use crate::{Error, ErrorKind, Result, files::replace_folder, limits::check_file_size};
use std::{
    cmp::Reverse,
    collections::BTreeSet,
    fmt,
    fs::{self, File},
    io,
    ops::ControlFlow,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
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
/// The source is a folder of [`Shard`](crate::Shard)s, a folder of Paddle's with `meta.json`, or a
/// Hugging Face model, which needs [`ReshardOptions`]. Its other files are copied, but for those that
/// are [`left_out`](Self::left_out).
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
    left_out: Vec<(PathBuf, &'static str)>,
    outputs: Vec<Output>,
}

impl Resharding {
    /// Checks everything, and writes nothing.
    ///
    /// # Errors
    /// If a shard is missing, extra, truncated or unlike the others, if `ranks` would leave one with
    /// nothing, or if the target holds anything or lies in the source. The error names the file.
    pub fn new(source: impl AsRef<Path>, target: impl AsRef<Path>, ranks: usize) -> Result<Self> {
        Self::with_options(source, target, ranks, &ReshardOptions::default())
    }

    /// As [`new`](Self::new), and can also split a Hugging Face model, or join shards into one.
    ///
    /// # Errors
    /// Also if an index disagrees with its files, if a pattern matches no tensor or conflicts with
    /// another, or if an option does not apply to this source.
    pub fn with_options(
        source: impl AsRef<Path>,
        target: impl AsRef<Path>,
        ranks: usize,
        options: &ReshardOptions,
    ) -> Result<Self> {
        let source = source.as_ref();
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(Error::invalid(format!(
                "there are {ranks} ranks: expected 1 to {MAX_RANKS}"
            )));
        }
        let request = Request { source, target: target.as_ref(), ranks, options };
        let mut listing = Listing::of(source)?;
        let target = check_target(&listing, request.target)?;
        let Found { mut description, mut outputs } = formats::plan(&mut listing, &request)?;
        leave_out_lists(&mut listing)?;
        let new: BTreeSet<_> = outputs.iter().map(|output| &output.path).collect();
        if let Some(taken) = listing.entries().find(|path| new.contains(path)) {
            let kind = if listing.folders.contains(taken) { "folder" } else { "file" };
            let problem = format!("it is a {kind} with a new shard's name");
            return Err(bad(&listing.source.join(taken), problem));
        }
        for output in &mut outputs {
            output.permissions = listing.permissions.clone();
        }
        let copies = listing.copies()?;
        description.push(format!("other files, which are copied: {}", copies.len()));
        outputs.extend(copies);
        let Listing { folders, links, mut left_out, .. } = listing;
        left_out.sort();
        let source = source.into();
        Ok(Self { source, target, ranks, description, folders, links, left_out, outputs })
    }

    /// The files and folders inside the source that the target does not get, each with the reason.
    /// They hold or list the old weights, as `pytorch_model.bin` does.
    pub fn left_out(&self) -> impl Iterator<Item = (&Path, &str)> {
        self.left_out.iter().map(|(path, reason)| (path.as_path(), *reason))
    }

    /// The size of the target.
    pub fn bytes(&self) -> u64 {
        self.outputs.iter().map(Output::len).sum()
    }

    /// Writes the target, which appears whole or not at all. The source is only read.
    ///
    /// # Errors
    /// If a file cannot be read or written, as on a full disk or past the limit of `ulimit -f`.
    pub fn run(&self) -> Result<()> {
        self.run_with(|_| ControlFlow::Continue(()))
    }

    /// As [`run`](Self::run), and tells `progress` how many of the [`bytes`](Self::bytes) have been
    /// written. It may call the work off.
    pub fn run_with(&self, mut progress: impl FnMut(u64) -> ControlFlow<()>) -> Result<()> {
        let written = replace_folder(&self.target, |partial| {
            self.check_room(partial)?;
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

    /// Refuses a target that would not fit in `folder`, before any time is spent on it.
    fn check_room(&self, folder: &Path) -> io::Result<()> {
        // Of several that are equally large, this gives the first.
        if let Some(largest) = self.outputs.iter().min_by_key(|output| Reverse(output.len())) {
            check_file_size(largest.len()).map_err(|cause| largest.blame(cause))?;
        }
        let needed = self.bytes();
        let disk = rustix::fs::statvfs(folder)?;
        let free = disk.f_bfree.saturating_mul(disk.f_frsize);
        // Some file systems report no size at all.
        if disk.f_blocks > 0 && free < needed {
            return Err(io::Error::other(format!(
                "no space left on its disk: it takes {needed} bytes, and {free} are free"
            )));
        }
        Ok(())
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
                            return drop(tell.send(Err(output.blame(cause))));
                        }
                    }
                })?;
            }
            let mut done = 0;
            // The last report lets the caller stop work that was only waiting for the disk.
            news.into_iter().chain([Ok(0)]).try_for_each(|bytes| {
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
        for (path, reason) in self.left_out() {
            writeln!(f, "  {path:?} is left out: {reason}")?;
        }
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
