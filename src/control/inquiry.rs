//! Warnings of long waits, which also say what the awaited ranks are waiting for themselves. That is
//! how ranks that wait for each other in different contexts, or in different kinds of call, show up.

use super::{
    diagnosis::Names,
    dialling::Dialler,
    watch::{WaitingMessage, Watch},
};
use crate::{
    error::listed,
    observe::log_aside,
    topology::{ContextId, ProcessId},
};
use std::{sync::Arc, time::Duration};

/// How many of the awaited ranks are asked.
const MAX_ASKED: usize = 4;
/// How many of a process's waits it tells of.
const MAX_WAITS: usize = 4;
/// A message that is still waiting is seen more often than this.
const MESSAGE_MEMORY: Duration = Duration::from_millis(500);

/// What this process is waiting for, in words that follow its name.
pub(super) fn own_waits<'a>(watches: impl Iterator<Item = &'a Arc<Watch>>) -> Option<String> {
    let mut waits = Vec::new();
    for watch in watches {
        let place = if watch.context == ContextId::WORLD {
            "of the whole job".into()
        } else {
            format!("of the group of the job's ranks {}", listed(watch.members.iter().map(|p| p.0)))
        };
        if let Some(call) = watch.waiting_call() {
            waits.push(format!("in {} {place}", call.title()));
        }
        if let Some(WaitingMessage { title, peer, seen }) = watch.state().waiting_message
            && seen.elapsed() < MESSAGE_MEMORY
        {
            let whom = peer.map_or("any rank".into(), |peer| format!("the job's rank {}", peer.0));
            waits.push(format!("for {whom} in a {title} {place}"));
        }
    }
    waits.truncate(MAX_WAITS);
    (!waits.is_empty()).then(|| format!("is waiting {}", waits.join(", and ")))
}

/// Logs `warning`, with the answers of the members that it is about.
pub(super) async fn warn(
    dialler: Dialler,
    members: Arc<[ProcessId]>,
    mut warning: String,
    awaited: Vec<ProcessId>,
) {
    let names = Names::new(&members, &dialler.shared.table);
    let me = dialler.shared.links.me;
    for process in awaited.into_iter().filter(|&process| process != me).take(MAX_ASKED) {
        if let Some(waits) = dialler.inquire(process).await {
            let waits: String = waits.chars().filter(|c| !c.is_control()).collect();
            warning += &format!("; {} {waits}", names.one(process));
        }
    }
    log_aside!(WARN, "{warning}");
}
