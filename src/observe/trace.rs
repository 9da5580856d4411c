//! A timeline in the Trace Event format, which Perfetto opens.
//!
//! All ranks add to one file under a lock, and leave it a whole JSON array each time. A thread of
//! its own does that, so a slow disk or a stuck lock holds up no call and no heartbeat.

use crate::{limits::check_file_size, sync::lock};
use std::{
    collections::HashMap,
    fmt::Write,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant, SystemTime},
};

const START: &str = r#"[{"name":"tierce_trace","ph":"M","pid":0,"args":{"version":1}}"#;
const END: &str = "]\n";
const FLUSH_PERIOD: Duration = Duration::from_millis(100);
/// While the writer is this far behind, spans are left out.
const MAX_UNWRITTEN_BYTES: usize = 256 << 20;

pub(crate) struct Trace {
    rank: usize,
    /// A moment, and the time of day at it, by which ranks on different machines line up.
    origin: (Instant, Duration),
    spans: Mutex<Spans>,
    /// `None` once a write has failed.
    file: Mutex<Option<File>>,
    log: tracing::Dispatch,
}

#[derive(Default)]
struct Spans {
    unwritten: String,
    /// By context and kind, each track's number and the end of its latest span.
    tracks: HashMap<(u64, &'static str), Vec<(usize, Instant)>>,
    track_count: usize,
}

fn micros(time: Duration) -> String {
    format!("{}.{:03}", time.as_micros(), time.subsec_nanos() % 1000)
}

impl Trace {
    pub(crate) fn open(
        folder: &Path,
        job: u64,
        rank: usize,
        log: tracing::Dispatch,
    ) -> io::Result<Arc<Self>> {
        std::fs::create_dir_all(folder)?;
        let path = folder.join(format!("trace-{job:016x}.json"));
        let file = File::options().create(true).truncate(false).write(true).open(path)?;
        let unwritten = format!(
            ",\n{{\"name\":\"process_name\",\"ph\":\"M\",\"pid\":{rank},\"args\":{{\"name\":\"rank {rank}\"}}}}"
        );
        let trace = Arc::new(Self {
            rank,
            origin: (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            spans: Mutex::new(Spans { unwritten, ..Spans::default() }),
            file: Mutex::new(Some(file)),
            log,
        });
        let weak = Arc::downgrade(&trace);
        std::thread::Builder::new().name("tierce-trace".into()).spawn(move || write(&weak))?;
        Ok(trace)
    }

    /// Adds a span that ends now.
    #[cold]
    pub(crate) fn span(
        &self,
        context: u64,
        kind: &'static str,
        name: &str,
        detail: &str,
        start: Instant,
    ) {
        let end = Instant::now();
        let rank = self.rank;
        let [name, detail] = [name, detail].map(serde_json::Value::from);
        let spans = &mut *lock(&self.spans);
        if spans.unwritten.len() > MAX_UNWRITTEN_BYTES {
            return;
        }
        // Spans on one track must not overlap, so calls at once get a track each.
        let tracks = spans.tracks.entry((context, kind)).or_default();
        let place = tracks.iter().position(|track| track.1 <= start).unwrap_or_else(|| {
            spans.track_count += 1;
            let track = spans.track_count;
            let group = if context == 0 { String::new() } else { format!(" of group {context:x}") };
            let _ = write!(spans.unwritten, ",\n{{\"name\":\"thread_name\",\"ph\":\"M\",\"pid\":{rank},\"tid\":{track},\"args\":{{\"name\":\"{kind}{group}\"}}}}");
            tracks.push((track, end));
            tracks.len() - 1
        });
        tracks[place].1 = end;
        let track = tracks[place].0;
        let at = micros(self.origin.1 + (start - self.origin.0));
        let took = micros(end - start);
        let _ = write!(
            spans.unwritten,
            ",\n{{\"name\":{name},\"ph\":\"X\",\"pid\":{rank},\"tid\":{track},\"ts\":{at},\"dur\":{took},\"args\":{{\"detail\":{detail}}}}}"
        );
    }

    pub(crate) fn flush(&self) {
        let mut file = lock(&self.file);
        let unwritten = std::mem::take(&mut lock(&self.spans).unwritten);
        if let Some(open) = file.as_ref().filter(|_| !unwritten.is_empty())
            && let Err(cause) = append(open, &unwritten)
        {
            *file = None;
            tracing::dispatcher::with_default(&self.log, || {
                tracing::warn!("the timeline ends here (TIERCE_TRACE): {cause}");
            });
        }
    }
}

fn append(file: &File, events: &str) -> io::Result<()> {
    file.lock()?;
    let end = file.metadata()?.len().saturating_sub(END.len() as u64);
    let text = [if end == 0 { START } else { "" }, events, END].concat();
    let written = check_file_size(end + text.len() as u64)
        .and_then(|()| file.write_all_at(text.as_bytes(), end));
    written.and(file.unlock())
}

/// The writer's whole life.
fn write(trace: &Weak<Trace>) {
    while trace.upgrade().map(|trace| trace.flush()).is_some() {
        std::thread::sleep(FLUSH_PERIOD);
    }
}
