//! The started calls on one worker: which of them may run, and the order in which they end.
//!
//! A context's collectives begin in order and end in order. Between nodes, several may be in
//! progress at once, so that one's bytes fill the link while another waits for its latency.

use super::{
    callbacks::shielded,
    collective::Turn,
    completion::Outcome,
    device::{Carrier, DeviceWork},
    messages::{Posted, TransferId},
    poll::poll,
    started::{Ending, OwnedOp, release},
    summary::Summary,
};
use crate::{
    control::Settlement,
    op::{Buffers, Op, Trouble},
    topology::ROUND_BYTES,
    transport::Pace,
};
use std::{
    any::Any,
    collections::VecDeque,
    future::poll_fn,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::Arc,
    task::Poll,
};

/// A collective joins those in progress only while they are fewer than this, and have fewer bytes.
const MAX_OVERLAPPING_CALLS: usize = 16;
const MAX_OVERLAPPING_BYTES: usize = ROUND_BYTES;
/// One that may need scratch memory must fit within this, together with them.
const MAX_OVERLAPPING_SCRATCH: usize = ROUND_BYTES / 4 * 3;

pub(super) struct Submission {
    pub work: Work,
    pub ending: Ending,
}

pub(super) enum Work {
    OnHost(Box<dyn OwnedOp>),
    OnDevice(DeviceWork),
    /// A message that has been posted already.
    Message(Box<dyn OwnedOp>, TransferId, Summary, Carrier),
}

/// What decides whether a collective may be in progress beside others.
enum Company {
    Alone,
    /// Between nodes, beside those with other memory.
    Host(Footprint),
    /// Beside the like of it, since their streams keep them in order.
    Queued,
}

impl Company {
    fn of(work: &mut Work) -> Self {
        match work {
            Work::OnHost(op) => Footprint::of(op.op().buffers).map_or(Self::Alone, Self::Host),
            Work::OnDevice(work) if work.may_be_queued() => Self::Queued,
            Work::OnDevice(_) | Work::Message(..) => Self::Alone,
        }
    }

    fn footprint(&self) -> Option<&Footprint> {
        if let Self::Host(footprint) = self { Some(footprint) } else { None }
    }
}

/// The host memory that a collective reads, and that it writes.
struct Footprint {
    read: Range<usize>,
    written: Range<usize>,
}

impl Footprint {
    /// `None` for a call that must run alone, since its memory is a list or is on a device.
    fn of(mut buffers: Buffers) -> Option<Self> {
        if buffers.list.is_some() || buffers.is_on_device() {
            return None;
        }
        let addresses = |bytes: &[u8]| bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len();
        let (input, output) = buffers.on_host();
        Some(Self { read: addresses(input), written: addresses(output) })
    }

    fn bytes(&self) -> usize {
        self.read.len().max(self.written.len())
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let meet = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
        meet(&self.written, &other.written)
            || meet(&self.written, &other.read)
            || meet(&self.read, &other.written)
    }
}

enum State<'a> {
    Running(Pin<Box<dyn Future<Output = Outcome> + 'a>>),
    Done(Outcome),
}

struct Task<'a> {
    state: State<'a>,
    ending: Ending,
    company: Company,
}

/// The collectives of one context.
struct Line<'a> {
    running: VecDeque<Task<'a>>,
    waiting: VecDeque<Submission>,
}

pub(super) struct Schedule<'a> {
    pace: &'a Pace,
    /// None is empty.
    lines: Vec<Line<'a>>,
    messages: Vec<Task<'a>>,
}

pub(super) fn panicked(panic: &(dyn Any + Send)) -> Trouble {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    Trouble::Local(format!("its progress thread panicked: {}", text.unwrap_or("no message")))
}

impl<'a> Schedule<'a> {
    pub fn new(pace: &'a Pace) -> Self {
        Self { pace, lines: Vec::new(), messages: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty() && self.messages.is_empty()
    }

    pub fn add(&mut self, submission: Submission) {
        if matches!(submission.work, Work::Message(..)) {
            return self.messages.push(Task::new(submission, Company::Alone, self.pace));
        }
        match self.lines.iter_mut().find(|line| line.is_for(&submission.ending)) {
            Some(line) => line.waiting.push_back(submission),
            None => {
                self.lines.push(Line { running: VecDeque::new(), waiting: [submission].into() })
            }
        }
    }

    pub fn poll(&mut self) {
        for line in &mut self.lines {
            line.poll(self.pace);
        }
        self.lines.retain(|line| line.running.len() + line.waiting.len() > 0);
        for task in self.messages.extract_if(.., |task| task.poll()) {
            task.end(self.pace);
        }
    }
}

impl<'a> Line<'a> {
    fn is_for(&self, ending: &Ending) -> bool {
        let running = self.running.front().map(|task| &task.ending);
        let first = running.or(self.waiting.front().map(|submission| &submission.ending));
        first.is_some_and(|first| Arc::ptr_eq(&first.communicator, &ending.communicator))
    }

    fn poll(&mut self, pace: &'a Pace) {
        while let Some(next) = self.waiting.front_mut() {
            let company = Company::of(&mut next.work);
            if !may_begin(&self.running, &next.ending, &company) {
                break;
            }
            self.running
                .extend(self.waiting.pop_front().map(|next| Task::new(next, company, pace)));
        }
        for task in &mut self.running {
            task.poll();
        }
        while self.running.front().is_some_and(|task| matches!(task.state, State::Done(_)))
            && let Some(task) = self.running.pop_front()
        {
            task.end(pace);
        }
    }
}

fn may_begin(running: &VecDeque<Task>, next: &Ending, company: &Company) -> bool {
    let communicator = &next.communicator;
    let number = next.number.unwrap_or_default();
    let Some(last) = running.back() else { return communicator.turns.has_come(number) };
    if last.ending.number != Some(number - 1) || running.len() >= MAX_OVERLAPPING_CALLS {
        return false;
    }
    let next = match company {
        Company::Host(footprint) if !communicator.topology.is_one_node() => footprint,
        Company::Queued => return matches!(last.company, Company::Queued),
        Company::Host(_) | Company::Alone => return false,
    };
    let mut others = running.iter().map(|task| task.company.footprint());
    let bytes: usize = others.clone().flatten().map(Footprint::bytes).sum();
    let lacks_room =
        next.written.len() < next.read.len() && bytes + next.bytes() > MAX_OVERLAPPING_SCRATCH;
    !lacks_room
        && bytes < MAX_OVERLAPPING_BYTES
        && others.all(|other| other.is_some_and(|other| !other.conflicts_with(next)))
}

impl<'a> Task<'a> {
    fn new(Submission { work, ending }: Submission, company: Company, pace: &'a Pace) -> Self {
        let communicator = ending.communicator.clone();
        let completion = ending.completion.clone();
        let turn = Turn { number: ending.number.unwrap_or_default(), sends_done: 0, pace };
        let future = async move {
            match work {
                Work::OnHost(mut op) => {
                    let outcome = communicator.collective(op.op(), turn).await;
                    release(op);
                    outcome.map(|()| None)
                }
                Work::OnDevice(work) => {
                    Box::pin(communicator.device_collective(work, turn)).await.map(|()| None)
                }
                Work::Message(mut op, id, summary, carrier) => {
                    let posted = Posted::new(communicator.resources.table(), id);
                    let Op { buffers, timeout, .. } = op.op();
                    let limit = || completion.limit(timeout);
                    let outcome = communicator
                        .finish_message(posted, &summary, buffers, Some(carrier), limit, pace)
                        .await;
                    release(op);
                    outcome
                }
            }
        };
        Self { state: State::Running(Box::pin(future)), ending, company }
    }

    /// Returns whether it is done. A panic fails the context, as any other fault of this rank would.
    fn poll(&mut self) -> bool {
        let State::Running(future) = &mut self.state else { return true };
        let next = match catch_unwind(AssertUnwindSafe(|| poll(future.as_mut()))) {
            Ok(Poll::Pending) => return false,
            Ok(Poll::Ready(outcome)) => State::Done(outcome),
            Err(panic) => {
                let communicator = self.ending.communicator.clone();
                let trouble = panicked(&*panic);
                let settlement =
                    Settlement::of_other(&communicator.membership, "a started call", trouble);
                let error = poll_fn(move |_| settlement.poll(&communicator.membership).map(Err));
                State::Running(Box::pin(error))
            }
        };
        let finished = std::mem::replace(&mut self.state, next);
        shielded(|| drop(finished));
        self.poll()
    }

    fn end(self, pace: &Pace) {
        if let State::Done(outcome) = self.state {
            self.ending.end(outcome);
            pace.note_activity();
        }
    }
}
