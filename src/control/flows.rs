//! Opens the further connections that links ask for.

use super::{
    command::Command,
    dialling::{Dialled, dial_flow},
    shared::Shared,
};
use crate::{
    bootstrap::Reply,
    net::{Socket, Token, encode},
    observe::log_aside,
    topology::ProcessId,
    transport::{FlowNews, Path},
};
use rustix::process::{Resource, getrlimit};
use std::{sync::Arc, time::Duration};
use tokio::time::timeout;

/// The most that a process opens beyond each link's first, over all its links.
pub(super) const MAX_FLOWS: usize = 256;
/// A link tunes nothing while it waits for a flow. This allows for two lost packets in connecting.
const PATIENCE: Duration = Duration::from_secs(4);
const PATIENCE_TRIPS: u32 = 8;

pub(super) struct Flows {
    shared: Arc<Shared>,
    token: Token,
    /// How many more may be opened.
    allowance: usize,
}

impl Flows {
    pub fn new(shared: Arc<Shared>, token: Token) -> Self {
        // As many may come from the peers, and most descriptors are left for the program.
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self { shared, token, allowance: MAX_FLOWS.min((files / 8) as usize) }
    }

    /// The cards of two processes are paired in the order of their lists.
    pub fn path_to(&self, peer: ProcessId) -> Path {
        let cards = |process: ProcessId| self.shared.table.peers[process.0].card_count();
        let shared = Arc::downgrade(&self.shared);
        let tell =
            move |news| _ = shared.upgrade().map(|shared| shared.tell(Command::Flows(peer, news)));
        Path { cards: cards(self.shared.links.me).max(cards(peer)), tell: Box::new(tell) }
    }

    pub fn hear(&mut self, peer: ProcessId, news: FlowNews) {
        match news {
            FlowNews::Wanted { card } if self.allowance == 0 => {
                self.shared.links.add_outgoing_flow(peer, card, None)
            }
            FlowNews::Wanted { card } => {
                self.allowance -= 1;
                tokio::spawn(open(self.shared.clone(), self.token.clone(), peer, card));
            }
            FlowNews::Outgrown { flows } => log_aside!(
                DEBUG,
                "sending to rank {} on {flows} flows, since the path holds more than fewer sockets do",
                peer.0
            ),
            FlowNews::Tried { tried, rate, rate_before, kept } => log_aside!(
                DEBUG,
                "sending to rank {} on {kept} flows, since {tried} carried {:.3} Gbit/s and fewer {:.3}",
                peer.0,
                rate * 8e-9,
                rate_before * 8e-9
            ),
        }
    }

    /// If the link is not there yet, the connection closes, and its caller tries again.
    pub fn accept(&self, peer: ProcessId, socket: Socket) {
        if let Some(stream) = self.shared.links.add_incoming_flow(peer, socket.into_descriptor()) {
            let mut welcome = Vec::new();
            encode(&Reply::Welcome, &mut welcome);
            let _ = stream.write(&welcome);
        }
    }
}

async fn open(shared: Arc<Shared>, token: Token, peer: ProcessId, card: usize) {
    let patience = PATIENCE
        + PATIENCE_TRIPS * shared.table.round_trips.inside.max(shared.table.round_trips.between);
    let dialling = dial_flow(&token, &shared.table, shared.links.me, peer, card);
    let problem = match timeout(patience, dialling).await.unwrap_or(Dialled::Silent) {
        Dialled::Connected(socket) => {
            return shared.links.add_outgoing_flow(peer, card, Some(socket.into_descriptor()));
        }
        Dialled::Refused(reason) => reason,
        Dialled::Exhausted => "this process has too many open files".into(),
        Dialled::Silent | Dialled::Crossed => "it does not answer".into(),
    };
    shared.links.add_outgoing_flow(peer, card, None);
    let address = shared.table.peers[peer.0].card(card);
    if card > 0 && !shared.is_gone(peer) {
        log_aside!(
            WARN,
            "cannot use the card at {address} of rank {}, from TIERCE_IFACE: {problem}",
            peer.0
        );
    } else {
        log_aside!(DEBUG, "cannot open a further flow to rank {} ({address}): {problem}", peer.0);
    }
}
