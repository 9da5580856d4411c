//! The newcomers that wait at this process for a place in its job, and the listener that they call.

use super::message::{Hello, Offer, Reply};
use crate::{
    net::{Origin, Socket, Token, admit},
    observe::{flush_lines, log_aside},
    sync::lock,
};
use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::Duration,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

/// How often a process tries to take over its node's port, and asks a newcomer whether it is still there.
const PERIOD: Duration = Duration::from_millis(200);
/// A newcomer that takes longer to answer leaves the list, since it would hold up the members.
const ANSWER_PATIENCE: Duration = Duration::from_secs(2);

/// A process has one for as long as it is in a job, or in one that the job has grown into.
pub(crate) struct WaitList {
    /// Every node of the job answers at this port.
    pub port: u16,
    queue: Arc<Mutex<Queue>>,
    listener: Mutex<Option<Listener>>,
    origin: Origin,
}

#[derive(Default)]
struct Queue {
    is_open: bool,
    nodes: Vec<SocketAddr>,
    waiting: Vec<Waiting>,
}

/// Its thread ends when the sender is dropped.
struct Listener(oneshot::Sender<()>, JoinHandle<()>);

/// One newcomer. Dropping this hangs up on it, and unless it has joined by then, it asks again.
pub(crate) struct Waiting(mpsc::Sender<Offer>);

impl Waiting {
    pub fn offer(&self, offer: Offer) {
        let _ = self.0.try_send(offer);
    }

    pub fn is_gone(&self) -> bool {
        self.0.is_closed()
    }
}

impl WaitList {
    /// It refuses newcomers until it is opened.
    pub fn new(port: u16) -> Arc<Self> {
        let listener = Mutex::default();
        Arc::new(Self { port, queue: Arc::default(), listener, origin: Origin::here() })
    }

    pub fn is_open(&self) -> bool {
        lock(&self.queue).is_open
    }

    /// From now on, this process answers at the job's port whenever no other of its node does. Where nodes
    /// are loopback addresses of one machine, `only_at` keeps each to its own. The listener has a thread of
    /// its own, since it outlasts each job, and since a job of one process has no control thread.
    pub fn open(
        &self,
        token: &Token,
        only_at: Option<IpAddr>,
        log: &tracing::Dispatch,
    ) -> io::Result<()> {
        let mut listener = lock(&self.listener);
        if listener.is_some() {
            return Ok(());
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (stop, stopped) = oneshot::channel();
        let work = listen(self.queue.clone(), token.clone(), only_at, self.port);
        let log = log.clone();
        let serve = move || {
            tracing::dispatcher::with_default(&log, || {
                runtime.block_on(async {
                    tokio::select! {
                        () = work => {}
                        _ = stopped => {}
                    }
                });
                flush_lines(PERIOD);
            });
        };
        lock(&self.queue).is_open = true;
        *listener = Some(Listener(
            stop,
            thread::Builder::new().name("tierce-newcomers".into()).spawn(serve)?,
        ));
        Ok(())
    }

    /// Newcomers are told of these, in case the node at which they wait is lost.
    pub fn set_nodes(&self, nodes: Vec<SocketAddr>) {
        lock(&self.queue).nodes = nodes;
    }

    /// How many newcomers are waiting.
    pub fn count(&self) -> usize {
        lock(&self.queue).waiting.iter().filter(|waiting| !waiting.is_gone()).count()
    }

    pub fn take(&self) -> Vec<Waiting> {
        let mut waiting = std::mem::take(&mut lock(&self.queue).waiting);
        waiting.retain(|waiting| !waiting.is_gone());
        waiting
    }

    /// For a newcomer that has called another of this process's listeners, as it does at rank 0.
    pub fn attend(&self, socket: Socket) {
        tokio::spawn(attend(self.queue.clone(), socket));
    }
}

impl Drop for WaitList {
    fn drop(&mut self) {
        let Some(Listener(stop, thread)) = lock(&self.listener).take() else { return };
        if self.origin.is_here() {
            drop(stop);
            let _ = thread.join();
        } else {
            std::mem::forget((stop, thread));
        }
    }
}

async fn listen(queue: Arc<Mutex<Queue>>, token: Token, only_at: Option<IpAddr>, port: u16) {
    let mut is_first_try = true;
    let listener = loop {
        let listened = match only_at {
            Some(ip) => Socket::listen(&SocketAddr::new(ip, port).into()),
            None => Socket::listen_anywhere(port),
        };
        match listened {
            Ok(listener) => break listener,
            Err(cause) if is_first_try => log_aside!(
                DEBUG,
                "leaving newcomers to whoever has port {port}, until it is free: {cause}"
            ),
            Err(_) => {}
        }
        is_first_try = false;
        sleep(PERIOD).await;
    };
    log_aside!(DEBUG, "answering newcomers for this node, at port {port}");
    let (sender, mut arrivals) = mpsc::channel(64);
    tokio::spawn(admit(token, listener, sender));
    while let Some((socket, hello)) = arrivals.recv().await {
        match hello {
            Hello::Wait => drop(tokio::spawn(attend(queue.clone(), socket))),
            Hello::Join(applicant) => {
                socket.send_now(&Reply::Refused(applicant.refusal_of_started_job(port)));
            }
            // It is calling the first rank 0, which had this port and has left.
            Hello::Member { .. } => socket.send_now(&Reply::Later),
        }
    }
}

async fn attend(queue: Arc<Mutex<Queue>>, socket: Socket) -> io::Result<()> {
    if !lock(&queue).is_open {
        return socket.send(&Reply::NotElastic).await;
    }
    let (sender, mut offers) = mpsc::channel(1);
    let mut unlisted = Some(Waiting(sender));
    let offer = loop {
        let nodes = lock(&queue).nodes.clone();
        socket.send(&Reply::KeepWaiting(nodes)).await?;
        timeout(ANSWER_PATIENCE, socket.receive::<()>(&mut Vec::new())).await??;
        if let Some(waiting) = unlisted.take() {
            log_aside!(INFO, "a newcomer is waiting");
            let mut queue = lock(&queue);
            queue.waiting.retain(|waiting| !waiting.is_gone());
            queue.waiting.push(waiting);
        }
        tokio::select! {
            offer = offers.recv() => break offer,
            () = hangup(&socket) => return Ok(()),
            () = sleep(PERIOD) => {}
        }
    };
    if let Some(offer) = offer {
        socket.send(&Reply::Offer(Box::new(offer))).await?;
        tokio::select! {
            _ = offers.recv() => {}
            () = hangup(&socket) => {}
        }
    }
    Ok(())
}

/// For a peer that has nothing to say.
async fn hangup(socket: &Socket) {
    let _ = socket.read_exact(&mut [0]).await;
}
