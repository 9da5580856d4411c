//! A timeline in the Trace Event format, which Perfetto opens.
//!
//! All ranks add to one file under a lock, and leave it a whole JSON array each time.

use std::{
    collections::HashMap,
    fmt::Write,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant, SystemTime},
};

const START: &str = r#"[{"name":"tierce_trace","ph":"M","pid":0,"args":{"version":1}}"#;
const END: &str = "]\n";
const FLUSH_BYTES: usize = 256 << 10;

pub(crate) struct Trace {
    rank: usize,
    /// A moment, and the time of day at it, by which ranks on different machines line up.
    origin: (Instant, Duration),
    state: Mutex<State>,
}

struct State {
    /// `None` once a write has failed.
    file: Option<File>,
    unwritten: String,
    /// By context and kind, each track's number and the end of its latest span.
    tracks: HashMap<(u64, &'static str), Vec<(usize, Instant)>>,
    track_count: usize,
}

impl Trace {
    pub(crate) fn open(folder: &Path, job: u64, rank: usize) -> io::Result<Self> {
        std::fs::create_dir_all(folder)?;
        let path = folder.join(format!("trace-{job:016x}.json"));
        let file = Some(File::options().create(true).truncate(false).write(true).open(path)?);
        let unwritten = format!(
            ",\n{{\"name\":\"process_name\",\"ph\":\"M\",\"pid\":{rank},\"args\":{{\"name\":\"rank {rank}\"}}}}"
        );
        let origin = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        Ok(Self {
            rank,
            origin,
            state: Mutex::new(State { file, unwritten, tracks: HashMap::new(), track_count: 0 }),
        })
    }

    /// A span that ends now.
    #[cold]
    pub(crate) fn span(
        &self,
        (context, kind): (u64, &'static str),
        name: &str,
        detail: &str,
        start: Instant,
    ) {
        let (rank, end) = (self.rank, Instant::now());
        let [name, detail] = [name, detail].map(serde_json::Value::from);
        let state = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        // Spans on one track must not overlap, so messages at once get a track each.
        let tracks = state.tracks.entry((context, kind)).or_default();
        let place = tracks.iter().position(|track| track.1 <= start).unwrap_or_else(|| {
            state.track_count += 1;
            let (track, group) = (state.track_count, if context == 0 { String::new() } else { format!(" of group {context:x}") });
            let _ = write!(state.unwritten, ",\n{{\"name\":\"thread_name\",\"ph\":\"M\",\"pid\":{rank},\"tid\":{track},\"args\":{{\"name\":\"{kind}{group}\"}}}}");
            tracks.push((track, end));
            tracks.len() - 1
        });
        tracks[place].1 = end;
        let micros =
            |time: Duration| format!("{}.{:03}", time.as_micros(), time.subsec_nanos() % 1000);
        let (track, at, took) =
            (tracks[place].0, micros(self.origin.1 + (start - self.origin.0)), micros(end - start));
        let _ = write!(
            state.unwritten,
            ",\n{{\"name\":{name},\"ph\":\"X\",\"pid\":{rank},\"tid\":{track},\"ts\":{at},\"dur\":{took},\"args\":{{\"detail\":{detail}}}}}"
        );
        if state.unwritten.len() > FLUSH_BYTES {
            state.flush();
        }
    }

    pub(crate) fn flush(&self) {
        self.state.lock().unwrap_or_else(PoisonError::into_inner).flush();
    }
}

impl State {
    fn flush(&mut self) {
        let append = |file: &File| {
            file.lock()?;
            let end = file.metadata()?.len().saturating_sub(END.len() as u64);
            let text = [if end == 0 { START } else { "" }, &self.unwritten, END].concat();
            file.write_all_at(text.as_bytes(), end).and(file.unlock())
        };
        if let Some(Err(cause)) =
            self.file.as_ref().filter(|_| !self.unwritten.is_empty()).map(append)
        {
            tracing::warn!("the timeline ends here (TIERCE_TRACE): {cause}");
            self.file = None;
        }
        self.unwritten.clear();
    }
}
