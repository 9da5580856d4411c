//! A newcomer's wait for a place in a running job.

use super::{
    Invitation,
    candidates::{look_up, with_port},
    message::{Hello, Offer, Reply},
    notes::Note,
    search::{CONNECT_PATIENCE, HEAD_START, SILENCE, call},
};
use crate::{
    error::{Error, ErrorKind, Result, listed},
    net::{Failure, Socket, Token},
    observe::log_aside,
    topology::Host,
};
use std::{collections::HashSet, io, net::SocketAddr, time::Duration};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};

/// The pause between two calls to one node.
const RETRY: Duration = Duration::from_millis(100);
/// A member speaks several times a second. After this much silence, the newcomer tries the other nodes.
const MEMBER_PATIENCE: Duration = Duration::from_secs(3);
/// After one node's refusal, the others have this long to answer.
const REFUSAL_GRACE: Duration = Duration::from_secs(1);
/// A job that has only just started may be about to call `grow` for the first time.
const NOT_ELASTIC_GRACE: Duration = Duration::from_secs(5);
/// A node's port is free for a moment when its holder exits. If all stay so this long, the job has ended.
const END_GRACE: Duration = Duration::from_secs(3);
const FIRST_WARNING: Duration = Duration::from_secs(10);
const MAX_KNOWN_NODES: usize = 512;

type Node = (Host, u16);

/// What a newcomer knows of the job, from one offer to the next.
pub(crate) struct Newcomer {
    /// The user's come first.
    nodes: Vec<Node>,
    /// Whether the job is known to have run, so that it will not be there later if it is not there now.
    has_run: bool,
    deadline: Instant,
}

/// Why a node has not put the newcomer on its list.
enum Miss {
    /// Nobody listens there.
    Closed,
    Unreachable(String),
    /// It may be another job's node, or the wrong one.
    Refused(String),
    NotElastic,
}

impl Newcomer {
    pub fn new(nodes: Vec<Node>, has_run: bool, timeout: Duration) -> Self {
        Self { nodes, has_run, deadline: Instant::now() + timeout }
    }

    /// Returns an offer, and the connection that stays open while it stands. Only this process's settings
    /// are read from `own`, and not its place.
    pub async fn await_offer(&mut self, own: &Invitation) -> Result<(Offer, Socket)> {
        let mut problem = String::from(SILENCE);
        if let Ok(outcome) = timeout_at(self.deadline, self.wait(own, &mut problem)).await {
            return outcome;
        }
        let waited = own.timeout;
        let text = format!(
            "timed out after {waited:.1?} (TIERCE_TIMEOUT): {}",
            self.cannot_join(&problem)
        );
        Err(Error::new(ErrorKind::Timeout, Vec::new(), text))
    }

    fn cannot_join(&self, problem: &str) -> String {
        let nodes = listed(self.nodes.iter().take(4).map(|(host, port)| format!("{host}:{port}")));
        format!("cannot join the job at {nodes} (TIERCE_JOIN): {problem}")
    }

    async fn wait(&mut self, own: &Invitation, problem: &mut String) -> Result<(Offer, Socket)> {
        loop {
            let (socket, mut reply) = self.find_member(own, problem).await?;
            self.has_run = true;
            *problem = "it has answered, but has not called `grow`".into();
            while let Reply::KeepWaiting(nodes) = reply {
                self.learn(nodes);
                let next = async {
                    socket.send(&()).await?;
                    socket.receive(&mut Vec::new()).await
                };
                reply = timeout(MEMBER_PATIENCE, next)
                    .await
                    .ok()
                    .and_then(io::Result::ok)
                    .unwrap_or(Reply::Later);
            }
            if let Reply::Offer(offer) = reply {
                return Ok((*offer, socket));
            }
        }
    }

    fn learn(&mut self, nodes: Vec<SocketAddr>) {
        for node in nodes.into_iter().map(|node| (node.ip().into(), node.port())) {
            if !self.nodes.contains(&node) && self.nodes.len() < MAX_KNOWN_NODES {
                self.nodes.push(node);
            }
        }
    }

    /// Calls all known nodes side by side, until one takes this newcomer.
    async fn find_member(&self, own: &Invitation, problem: &mut String) -> Result<(Socket, Reply)> {
        let (sender, mut answers) = mpsc::channel(16);
        let caller = |(place, node): (usize, &Node)| {
            keep_calling(own.token.clone(), node.clone(), place, sender.clone())
        };
        let _callers: JoinSet<_> = self.nodes.iter().enumerate().map(caller).collect();
        let start = Instant::now();
        let mut closed = HashSet::new();
        // A reason to give up, and when it becomes final.
        let mut refusal = None::<(String, Instant)>;
        let mut has_warned = false;
        loop {
            match timeout(RETRY, answers.recv()).await.ok().flatten() {
                Some((_, Ok(found))) => return Ok(found),
                Some((place, Err(Miss::Closed))) => {
                    closed.insert(place);
                    *problem =
                        "nothing listens there: is the job running, and is it elastic?".into();
                }
                Some((place, Err(Miss::Unreachable(reason)))) => {
                    closed.remove(&place);
                    *problem = reason;
                }
                Some((_, Err(Miss::Refused(reason)))) => {
                    refusal.get_or_insert((reason, Instant::now() + REFUSAL_GRACE));
                }
                Some((_, Err(Miss::NotElastic))) => {
                    let reason = "that job is not elastic: start it with `tierce run --elastic`, or have it \
                                  call `grow`";
                    refusal.get_or_insert((reason.into(), Instant::now() + NOT_ELASTIC_GRACE));
                }
                None => {}
            }

            if let Some((reason, _)) = refusal.as_ref().filter(|(_, due)| Instant::now() >= *due) {
                return Err(Error::join(self.cannot_join(reason)));
            }
            let patience = if closed.len() == self.nodes.len() {
                END_GRACE
            } else {
                own.peer_timeout.max(END_GRACE)
            };
            if self.has_run && start.elapsed() > patience {
                if let Some(agent) = &own.agent {
                    agent.tell(Note::TooLate);
                }
                return Err(Error::join(
                    self.cannot_join("none of its nodes answers any more, so it has ended"),
                ));
            }
            if start.elapsed() > FIRST_WARNING && !std::mem::replace(&mut has_warned, true) {
                log_aside!(WARN, "{}; still trying", self.cannot_join(problem));
            }
        }
    }
}

type Answer = std::result::Result<(Socket, Reply), Miss>;

async fn keep_calling(
    token: Token,
    node: Node,
    place: usize,
    answers: mpsc::Sender<(usize, Answer)>,
) {
    sleep(HEAD_START * place as u32).await;
    loop {
        let answer = ask(&token, &node).await;
        let is_found = answer.is_ok();
        // Each refusal puts a warning in the job's log.
        let pause = if matches!(answer, Err(Miss::Refused(_))) { 2 * REFUSAL_GRACE } else { RETRY };
        if answers.send((place, answer)).await.is_err() || is_found {
            return;
        }
        sleep(pause).await;
    }
}

/// Calls all of a node's addresses at once.
async fn ask(token: &Token, (host, port): &Node) -> Answer {
    let addresses = look_up(host).await;
    let addresses = addresses
        .map_err(|cause| Miss::Unreachable(format!("{host} does not resolve: {cause}")))?;
    let ask_at = |address| {
        let token = token.clone();
        let address = with_port(address, *port);
        timeout(2 * CONNECT_PATIENCE, async move {
            let socket = call(token, address, CONNECT_PATIENCE).await?;
            socket.send(&Hello::Wait).await?;
            let reply = socket.receive(&mut Vec::new()).await?;
            Ok((socket, reply))
        })
    };
    let mut calls: JoinSet<_> = addresses.into_iter().map(ask_at).collect();
    let mut miss = Miss::Closed;
    while let Some(Ok(called)) = calls.join_next().await {
        miss = match called {
            Ok(Ok((socket, reply @ Reply::KeepWaiting(_)))) => return Ok((socket, reply)),
            Ok(Ok((_, Reply::NotElastic))) => return Err(Miss::NotElastic),
            Ok(Ok(_)) => Miss::Unreachable("the job has yet to form".into()),
            Ok(Err(Failure::Io(cause))) if cause.kind() == io::ErrorKind::ConnectionRefused => miss,
            Ok(Err(Failure::Io(cause))) => Miss::Unreachable(cause.to_string()),
            Ok(Err(failure)) => Miss::Refused(failure.to_string()),
            Err(_) => Miss::Unreachable(SILENCE.into()),
        };
    }
    Err(miss)
}
