//! What the rest of the process asks of the control thread.

use super::{message::AbortRecord, watch::Watch};
use crate::{
    observe::Figures,
    topology::{ContextId, ProcessId},
    transport::FlowNews,
};
use std::{
    sync::{Arc, mpsc::Sender},
    time::Duration,
};

pub(super) enum Command {
    Open(Arc<Watch>),
    Close(ContextId),
    /// Closes every context, leaves the job, and then drops the sender.
    Leave(Sender<()>),
    Connect(ProcessId),
    /// From this generation of the link to this process.
    Flows(ProcessId, u64, FlowNews),
    Propose(AbortRecord),
    /// Logs who is missing from the call with this number, which has waited so long.
    WarnOfCall(ContextId, u64, Duration),
    /// Logs this warning about a message, and what its peer is waiting for.
    WarnOfMessage(ContextId, String, Option<ProcessId>),
    /// Sends the figures of this process, and of those among these others that answer.
    Census(Vec<ProcessId>, Sender<(ProcessId, Figures)>),
}
