//! A control connection. Writes never wait: what does not fit goes at a later tick.

use super::socket::{Socket, encode};
use serde::{Serialize, de::DeserializeOwned};
use std::sync::Arc;
use tokio::{sync::mpsc, task::JoinHandle};

#[derive(Default)]
pub(crate) struct Connection {
    open: Option<(Arc<Socket>, JoinHandle<()>)>,
    unsent: Vec<u8>,
}

impl Connection {
    /// Passes on each message that comes, and then `None`. Sends what was said before.
    pub fn open<M: DeserializeOwned + Send + 'static, E: Send + 'static>(
        &mut self,
        socket: Socket,
        events: mpsc::Sender<E>,
        event: impl Fn(Option<M>) -> E + Send + 'static,
    ) {
        let socket = Arc::new(socket);
        let reader = socket.clone();
        let task = tokio::spawn(async move {
            let mut buffer = Vec::with_capacity(256);
            while let Ok(message) = reader.receive(&mut buffer).await {
                let _ = events.send(event(Some(message))).await;
            }
            let _ = events.send(event(None)).await;
        });
        self.open = Some((socket, task));
        self.unsent.reserve(256);
        self.flush();
    }

    pub fn send(&mut self, message: &impl Serialize) {
        encode(message, &mut self.unsent);
        self.flush();
    }

    /// A broken connection is left for its reader to report, after what the peer had sent.
    pub fn flush(&mut self) {
        if let Some((socket, _)) = self.open.as_ref().filter(|_| !self.unsent.is_empty()) {
            self.unsent.drain(..socket.write_now(&self.unsent).unwrap_or(0));
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some((_, reader)) = &self.open {
            reader.abort();
        }
    }
}
