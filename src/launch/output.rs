//! Relays the ranks' output in whole lines, in bounded memory.

use std::{
    io::{self, Write},
    thread,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::mpsc,
};

/// A longer line is broken, so that a rank cannot fill the launcher's memory.
const MAX_LINE_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 16 << 10;

/// Writes on a thread of its own, so that a reader who stalls cannot keep signals from being heard.
#[derive(Clone)]
pub(super) struct Sink(mpsc::Sender<Vec<u8>>);

impl Sink {
    /// The thread ends once every clone is dropped, and all has been written.
    pub fn start(
        mut target: impl Write + Send + 'static,
    ) -> io::Result<(Self, thread::JoinHandle<()>)> {
        let (sender, mut lines) = mpsc::channel::<Vec<u8>>(16);
        let write = move || {
            while lines.blocking_recv().is_some_and(|lines| target.write_all(&lines).is_ok()) {}
        };
        Ok((Self(sender), thread::Builder::new().spawn(write)?))
    }

    pub fn is_idle(&self) -> bool {
        self.0.capacity() == self.0.max_capacity()
    }

    /// Ends with `source`. If the target closes first, the rank finds its own pipe closed.
    pub async fn relay(self, mut source: impl AsyncRead + Unpin, prefix: String) {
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
            let lines = prefixed(&pending[..whole], &prefix);
            pending.drain(..whole);
            if self.0.send(lines).await.is_err() || ended {
                return;
            }
        }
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
