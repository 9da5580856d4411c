//! Lets in the callers that prove the token. Others hold up nobody.

use super::{Failure, Socket, Token};
use crate::{limits::spare_descriptor, observe::log_aside};
use rustix::process::{Resource, getrlimit};
use serde::de::DeserializeOwned;
use std::{collections::VecDeque, time::Duration};
use tokio::{
    sync::mpsc,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

/// Past this many connections that have proved nothing, the oldest is dropped. Ranks call again.
const MAX_UNPROVEN: usize = 256;
/// Out of descriptors, the oldest still has this long, or ranks would only push each other out.
const EVICTION_GRACE: Duration = Duration::from_millis(20);
const PROOF_TIMEOUT: Duration = Duration::from_secs(20);

/// Passes on each caller that proves the token, with what it wants.
pub(crate) async fn admit<H: DeserializeOwned + Send + 'static>(
    token: Token,
    listener: Socket,
    arrivals: mpsc::Sender<(Socket, H)>,
) {
    let mut unproven = VecDeque::<JoinHandle<()>>::new();
    // Most descriptors are left for the job's own links and memory.
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let room = (files / 4).clamp(1, MAX_UNPROVEN as u64) as usize;
    // It is given up to answer a caller when no other descriptor is left, if only to say so.
    let mut reserve = spare_descriptor();
    let mut last_warning = None::<Instant>;
    loop {
        let accepted = listener.accept().await;
        unproven.retain(|task| !task.is_finished());
        match accepted {
            Ok(socket) => {
                reserve = reserve.or_else(spare_descriptor);
                unproven.drain(..unproven.len().saturating_sub(room - 1)).for_each(|t| t.abort());
                unproven.push_back(tokio::spawn(vet(token.clone(), socket, arrivals.clone())));
                tokio::task::yield_now().await;
            }
            // Descriptors have run out, most likely.
            Err(_) if reserve.is_some() && unproven.is_empty() => reserve = None,
            Err(cause) => match unproven.pop_front() {
                // Its descriptor is free once it has ended.
                Some(mut oldest) => {
                    if timeout(EVICTION_GRACE, &mut oldest).await.is_err() {
                        oldest.abort();
                        let _ = oldest.await;
                    }
                }
                None => {
                    if last_warning.is_none_or(|at| at.elapsed() > PROOF_TIMEOUT) {
                        log_aside!(WARN, "cannot accept a connection: {cause}");
                        last_warning = Some(Instant::now());
                    }
                    sleep(Duration::from_millis(20)).await;
                }
            },
        }
    }
}

async fn vet<H: DeserializeOwned + Send + 'static>(
    token: Token,
    socket: Socket,
    arrivals: mpsc::Sender<(Socket, H)>,
) {
    let from = socket.peer_address().map_or("this machine".into(), |address| address.to_string());
    match timeout(PROOF_TIMEOUT, token.answer(&socket)).await {
        Ok(Ok(())) => drop(tokio::spawn(async move {
            if let Ok(Ok(hello)) = timeout(PROOF_TIMEOUT, socket.receive(&mut Vec::new())).await {
                // This fails only once the job has ended.
                let _ = arrivals.send((socket, hello)).await;
            }
        })),
        Ok(Err(Failure::Io(_) | Failure::NotTierce)) | Err(_) => {
            log_aside!(DEBUG, "ignored a connection from {from}");
        }
        Ok(Err(failure)) => log_aside!(WARN, "refused a connection from {from}: {failure}"),
    }
}
