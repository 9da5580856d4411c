//! A control connection. Writes never wait: what does not fit goes at a later tick.

use super::socket::{Socket, encode};
use serde::{Serialize, de::DeserializeOwned};
use std::{io, sync::Arc};
use tokio::{sync::mpsc, task::JoinHandle};

/// All but a message are the last thing heard on a connection.
pub(crate) enum Heard<M> {
    Message(M),
    /// The other process is leaving the job.
    Farewell,
    /// The other end was closed, as it is when a process ends.
    Closed,
    /// It was reset, or has brought nonsense.
    Broken,
}

pub(crate) struct Connection {
    socket: Arc<Socket>,
    reader: JoinHandle<()>,
    unsent: Vec<u8>,
}

impl Connection {
    /// Passes on all that is heard.
    pub fn open<M: DeserializeOwned + Send + 'static, E: Send + 'static>(
        socket: Socket,
        events: mpsc::Sender<E>,
        event: impl Fn(Heard<M>) -> E + Send + 'static,
    ) -> Self {
        let socket = Arc::new(socket);
        let source = socket.clone();
        let reader = tokio::spawn(async move {
            let mut buffer = Vec::with_capacity(256);
            let end = loop {
                match source.receive(&mut buffer).await {
                    Ok(Some(message)) => _ = events.send(event(Heard::Message(message))).await,
                    Ok(None) => break Heard::Farewell,
                    Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                        break Heard::Closed;
                    }
                    Err(_) => break Heard::Broken,
                }
            };
            let _ = events.send(event(end)).await;
        });
        Self { socket, reader, unsent: Vec::with_capacity(256) }
    }

    pub fn send(&mut self, message: &impl Serialize) {
        encode(&Some(message), &mut self.unsent);
        self.flush();
    }

    /// The other end answers by closing the connection.
    pub fn send_farewell(&mut self) {
        encode(&None::<()>, &mut self.unsent);
        self.flush();
    }

    /// A broken connection is left for its reader to report, after what the peer had sent.
    pub fn flush(&mut self) {
        if self.unsent.is_empty() {
            let _ = self.socket.stream().try_flush();
        } else {
            self.unsent.drain(..self.socket.write_now(&self.unsent).unwrap_or(0));
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.reader.abort();
    }
}
