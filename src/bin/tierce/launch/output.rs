//! Relays the ranks' output in whole lines, in bounded memory.

use super::protocol::Order;
use std::{
    cell::Cell,
    collections::{HashMap, hash_map::Entry},
    fs::File,
    io::{self, BufWriter, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::{mpsc, watch},
};

/// A longer line is broken, so that a rank cannot fill the launcher's memory.
pub(super) const MAX_LINE_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 16 << 10;

thread_local!(static LAST_RELAYED: Cell<Option<Instant>> = const { Cell::new(None) });

pub(super) type Writer = thread::JoinHandle<io::Result<()>>;

/// Writes on a thread of its own, so that a reader who stalls cannot keep signals from being heard.
#[derive(Clone)]
pub(super) struct Sink(mpsc::Sender<Vec<u8>>);

impl Sink {
    /// The thread ends once every clone is dropped, and all has been written.
    pub fn start(mut target: impl Write + Send + 'static) -> io::Result<(Self, Writer)> {
        let (sender, mut lines) = mpsc::channel::<Vec<u8>>(16);
        let write = move || {
            std::iter::from_fn(|| lines.blocking_recv())
                .try_for_each(|lines| target.write_all(&lines))
        };
        Ok((Self(sender), thread::Builder::new().spawn(write)?))
    }

    /// Returns false if the target has failed, or has been closed.
    pub async fn write(&self, lines: Vec<u8>) -> bool {
        self.0.send(lines).await.is_ok()
    }

    /// Whether no relay on this thread has had anything to write, and none is waiting to.
    pub fn has_been_idle_for(&self, duration: Duration) -> bool {
        self.0.capacity() == self.0.max_capacity()
            && LAST_RELAYED.get().is_none_or(|at| at.elapsed() >= duration)
    }
}

/// Passes on one of a rank's two outputs.
pub(super) struct Relay {
    pub rank: usize,
    /// `o` or `e`.
    pub stream: char,
    pub launcher: Sink,
    /// Gives the file that takes over, if the rank is to outlive the launcher.
    pub fallback: Option<watch::Receiver<Option<Sink>>>,
}

impl Relay {
    /// Ends with `source`. If the target closes first, the rank finds its own pipe closed.
    pub async fn run(mut self, mut source: impl AsyncRead + Unpin) {
        let mut pending = Vec::new();
        loop {
            let known = pending.len();
            pending.reserve(READ_BYTES);
            let ended = source.read_buf(&mut pending).await.unwrap_or(0) == 0;
            let whole = match pending[known..].iter().rposition(|&byte| byte == b'\n') {
                _ if ended => pending.len(),
                Some(last) => known + last + 1,
                None if pending.len() >= MAX_LINE_BYTES => pending.len(),
                None => continue,
            };
            if !self.write(&pending[..whole]).await || ended {
                return;
            }
            pending.drain(..whole);
            LAST_RELAYED.set(Some(Instant::now()));
        }
    }

    async fn write(&mut self, text: &[u8]) -> bool {
        let Self { rank, stream, launcher, fallback } = self;
        let to_launcher = launcher.write(prefixed(text, &format!("{stream}{rank} ")));
        let Some(fallback) = fallback else { return to_launcher.await };
        let file = tokio::select! {
            biased;
            file = async { fallback.wait_for(Option::is_some).await.ok()?.clone() } => file,
            true = to_launcher => return true,
        };
        // A full disk must not stop the job either.
        if let Some(file) = file {
            file.write(prefixed(text, &format!("[rank {rank}] "))).await;
        }
        true
    }
}

fn prefixed(text: &[u8], prefix: &str) -> Vec<u8> {
    let mut lines = Vec::with_capacity(text.len() + prefix.len() + 1);
    for line in text.split_inclusive(|&byte| byte == b'\n') {
        lines.extend_from_slice(prefix.as_bytes());
        lines.extend_from_slice(line);
    }
    if lines.last().is_some_and(|&byte| byte != b'\n') {
        lines.push(b'\n');
    }
    lines
}

/// Where the launcher puts the ranks' lines.
pub(super) struct Outlets {
    /// Standard output and standard error.
    sinks: [Sink; 2],
    folder: Option<PathBuf>,
    prefixes_stdout: bool,
}

impl Outlets {
    /// With a `folder`, each rank's lines are added to a file there.
    pub fn start(
        folder: Option<&Path>,
        prefixes_stdout: bool,
    ) -> io::Result<(Arc<Self>, [Writer; 2])> {
        if let Some(folder) = folder {
            std::fs::create_dir_all(folder)
                .map_err(|cause| io::Error::other(format!("cannot make {folder:?}: {cause}")))?;
        }
        let (stdout, first) = Sink::start(io::stdout())?;
        let (stderr, second) = Sink::start(io::stderr())?;
        Ok((
            Arc::new(Self {
                sinks: [stdout, stderr],
                folder: folder.map(Into::into),
                prefixes_stdout,
            }),
            [first, second],
        ))
    }

    /// The launcher's own words.
    pub fn say(&self, text: String) {
        let sink = self.sinks[1].clone();
        tokio::spawn(async move { sink.write(format!("tierce: {text}\n").into()).await });
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch { outlets: self, lines: Default::default(), files: HashMap::new() }
    }
}

/// One host's lines, until it has no more at hand.
pub(super) struct Batch<'a> {
    outlets: &'a Outlets,
    lines: [Vec<u8>; 2],
    files: HashMap<usize, BufWriter<File>>,
}

impl Batch<'_> {
    /// Takes a line as an agent sends it, and drops any other.
    pub fn add(&mut self, line: &[u8]) -> io::Result<()> {
        let Some((stream @ (b'o' | b'e'), rest)) = line.split_first() else { return Ok(()) };
        let (digits, text) =
            rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
        let (Ok(rank), [b' ', text @ ..]) = (String::from_utf8_lossy(digits).parse(), text) else {
            return Ok(());
        };
        if let Some(folder) = &self.outlets.folder {
            let open = || {
                File::options()
                    .create(true)
                    .append(true)
                    .open(folder.join(format!("rank-{rank}.log")))
            };
            return match self.files.entry(rank) {
                Entry::Occupied(file) => file.into_mut().write_all(text),
                Entry::Vacant(place) => place.insert(BufWriter::new(open()?)).write_all(text),
            };
        }
        let lines = &mut self.lines[usize::from(*stream == b'e')];
        if *stream == b'e' || self.outlets.prefixes_stdout {
            [b"[rank ", digits, b"] "].iter().for_each(|part| lines.extend_from_slice(part));
        }
        lines.extend_from_slice(text);
        Ok(())
    }

    /// If standard output or standard error has failed, only its [`Writer`] knows why.
    pub async fn flush(&mut self) -> io::Result<()> {
        self.files.values_mut().try_for_each(BufWriter::flush)?;
        for (sink, lines) in self.outlets.sinks.iter().zip(&mut self.lines) {
            if !lines.is_empty() && !sink.write(std::mem::take(lines)).await {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
        }
        Ok(())
    }
}

/// Passes on a stretch of standard input each time that it is asked.
pub(super) fn read_input(orders: mpsc::UnboundedSender<Order>) -> std::sync::mpsc::Sender<()> {
    let (ask, asked) = std::sync::mpsc::channel();
    thread::spawn(move || {
        let mut bytes = [0; 1 << 16];
        asked.iter().try_for_each(|()| {
            let read = io::stdin().read(&mut bytes).unwrap_or(0);
            orders.send(Order::Input(bytes[..read].into())).ok()
        })
    });
    ask
}
