//! The files of a target, as recipes over the source's bytes, and the copying that makes them.

use rustix::fs::{Advice, fadvise};
use std::{
    fs::{File, Permissions},
    io::{self, BufReader, Read, Seek, SeekFrom, Write},
    num::NonZero,
    os::unix::fs::FileExt,
    panic::{RefUnwindSafe, UnwindSafe},
    path::{Path, PathBuf},
    sync::Arc,
};

/// Rows up to this long are gathered in memory. The kernel copies longer ones.
const BUFFER_BYTES: u64 = 512 << 10;
/// The most that is copied between two reports of progress.
const STEP_BYTES: u64 = 8 << 20;

pub(super) struct Output {
    /// Inside the target.
    pub path: PathBuf,
    pub permissions: Option<Permissions>,
    len: u64,
    recipe: Box<dyn Recipe>,
}

/// Makes a file's parts. The other bounds are those that a `Resharding` promises.
pub(super) trait Recipe:
    Fn() -> Vec<Part> + Send + Sync + UnwindSafe + RefUnwindSafe
{
}

impl<F: Fn() -> Vec<Part> + Send + Sync + UnwindSafe + RefUnwindSafe> Recipe for F {}

#[derive(Clone)]
pub(super) enum Part {
    Bytes(Vec<u8>),
    /// This many rows, each with a run of bytes from every strip.
    Rows(u64, Vec<Strip>),
}

/// Runs of `len` bytes in a file, `stride` apart.
#[derive(Clone)]
pub(super) struct Strip {
    pub path: Arc<Path>,
    pub start: u64,
    pub len: u64,
    pub stride: u64,
}

/// Hears of bytes that have been written, and may call the work off.
pub(super) type Report<'a> = dyn Fn(u64) -> io::Result<()> + 'a;

impl Strip {
    /// It is opened anew each time, since there may be more shards than descriptors.
    fn at(&self, row: u64) -> io::Result<File> {
        let mut file = File::open(&self.path).map_err(|cause| self.blame(cause))?;
        file.seek(SeekFrom::Start(self.start + row * self.stride)).map(|_| file)
    }

    fn blame(&self, cause: io::Error) -> io::Error {
        io::Error::new(cause.kind(), format!("{:?} cannot be read: {cause}", self.path))
    }

    fn copy(&self, row: u64, mut to: &File, report: &Report) -> io::Result<()> {
        if self.len == 0 {
            return Ok(());
        }
        let from = self.at(row)?;
        let mut left = self.len;
        // The kernel cannot guess the stride. Both this and the hint after a sync may be ignored.
        let next = self.start + (row + 1) * self.stride;
        let _ = fadvise(&from, next, NonZero::new(self.len.min(STEP_BYTES)), Advice::WillNeed);
        while left > 0 {
            match io::copy(&mut (&from).take(left.min(STEP_BYTES)), &mut to)? {
                0 => return Err(self.blame(io::ErrorKind::UnexpectedEof.into())),
                copied => report(copied).map(|()| left -= copied)?,
            }
        }
        Ok(())
    }

    /// Fills each of `places`, from `row` on.
    fn read<'a>(&self, row: u64, places: impl Iterator<Item = &'a mut [u8]>) -> io::Result<()> {
        let mut from = BufReader::new(self.at(row)?);
        for place in places {
            from.read_exact(place).map_err(|cause| self.blame(cause))?;
            from.seek_relative((self.stride - self.len) as i64)?;
        }
        Ok(())
    }
}

impl Part {
    /// One run of a file.
    pub fn run(path: Arc<Path>, start: u64, len: u64) -> Self {
        Self::Rows(1, vec![Strip { path, start, len, stride: len }])
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Rows(rows, strips) => rows * strips.iter().map(|strip| strip.len).sum::<u64>(),
        }
    }

    fn write(&self, mut to: &File, report: &Report) -> io::Result<()> {
        let (rows, strips) = match self {
            Self::Bytes(bytes) => return to.write_all(bytes).and_then(|()| report(self.len())),
            Self::Rows(..) if self.len() == 0 => return Ok(()),
            Self::Rows(rows, strips) => (*rows, strips),
        };
        let width = self.len() / rows;
        if width > BUFFER_BYTES {
            return (0..rows)
                .try_for_each(|row| strips.iter().try_for_each(|s| s.copy(row, to, report)));
        }
        let at_once = BUFFER_BYTES / width;
        let mut buffer = Vec::new();
        for first in (0..rows).step_by(at_once as usize) {
            buffer.resize((at_once.min(rows - first) * width) as usize, 0);
            let mut offset = 0;
            for strip in strips {
                let place = offset..offset + strip.len as usize;
                offset = place.end;
                strip.read(
                    first,
                    buffer.chunks_mut(width as usize).map(|row| &mut row[place.clone()]),
                )?;
            }
            to.write_all(&buffer)?;
            report(buffer.len() as u64)?;
        }
        Ok(())
    }
}

impl Output {
    pub fn new(path: impl Into<PathBuf>, parts: Vec<Part>) -> Self {
        Self::lazy(path, move || parts.clone())
    }

    /// Its parts exist only while it is written, so a plan does not hold a header for every rank.
    pub fn lazy(path: impl Into<PathBuf>, recipe: impl Recipe + 'static) -> Self {
        let len = recipe().iter().map(Part::len).sum();
        Self { path: path.into(), permissions: None, len, recipe: Box::new(recipe) }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Adds the file's name to an error.
    pub fn blame(&self, cause: io::Error) -> io::Error {
        io::Error::other(format!("{:?}: {cause}", self.path))
    }

    /// It is on the disk when this returns.
    pub fn write(&self, folder: &Path, report: &Report) -> io::Result<()> {
        let file = File::create_new(folder.join(&self.path))?;
        if let Some(permissions) = &self.permissions {
            // Not every file system keeps them.
            let _ = file.set_permissions(permissions.clone());
        }
        (self.recipe)().iter().try_for_each(|part| part.write(&file, report))?;
        // In the cache, it would push out the source.
        file.sync_all().map(|()| _ = fadvise(&file, 0, None, Advice::DontNeed))
    }
}

/// Whether two files hold the same `len` bytes, each from its own start.
pub(super) fn are_equal(runs: [(&Path, u64); 2], len: u64) -> io::Result<bool> {
    let files = [File::open(runs[0].0)?, File::open(runs[1].0)?];
    let mut buffers = [Vec::new(), Vec::new()];
    for offset in (0..len).step_by(BUFFER_BYTES as usize) {
        for ((file, buffer), (_, start)) in files.iter().zip(&mut buffers).zip(runs) {
            buffer.resize(BUFFER_BYTES.min(len - offset) as usize, 0);
            file.read_exact_at(buffer, start + offset)?;
        }
        if buffers[0] != buffers[1] {
            return Ok(false);
        }
    }
    Ok(true)
}
