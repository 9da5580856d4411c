//! The memory that one collective needs, whatever the size of its buffers. It is kept between calls,
//! so that a warm call allocates nothing, and it is shared by all the contexts of a job.

use crate::{
    algorithms::{Action, Key, Planner},
    op::Bounds,
    sync::lock,
};
use std::{
    cmp::Ordering,
    collections::{BinaryHeap, VecDeque},
    sync::Mutex,
};

/// As many as there can be calls that overlap in one context.
const MAX_SPARE: usize = 16;

#[derive(Default)]
pub(super) struct Workspace {
    pub bounds: Bounds,
    /// The counts that the other ranks will send.
    pub counts: Vec<usize>,
    pub course: CourseMemory,
}

/// What a collective needs once it has been checked.
#[derive(Default)]
pub(super) struct CourseMemory {
    /// For a survey of the network.
    pub rates: Vec<f32>,
    pub steps: StepMemory,
}

/// What the executor uses.
#[derive(Default)]
pub(super) struct StepMemory {
    /// The steps that have been planned and not done, in one queue for each thing that they wait for.
    pub queues: [BinaryHeap<Step>; 5],
    /// For each chunk from the first unfinished one on.
    pub progress: VecDeque<Progress>,
    /// All the steps of a round that has a single chunk, and so needs no queues.
    pub sequence: Vec<Action>,
    pub buffers: StepBuffers,
}

#[derive(Default)]
pub(super) struct StepBuffers {
    pub scratch: Vec<u8>,
    pub stack: Vec<u8>,
    /// A partial result from another node.
    pub partial: Vec<u8>,
    /// Frames in a wire format.
    pub outgoing: Vec<u8>,
    pub incoming: Vec<u8>,
    /// Whether `outgoing` holds a frame that the link has not yet taken.
    pub is_encoded: bool,
}

impl StepBuffers {
    #[inline]
    pub fn prepare(&mut self, planner: &impl Planner) {
        self.is_encoded = false;
        room(&mut self.scratch, planner.scratch_bytes());
        room(&mut self.stack, planner.stack_bytes());
    }
}

#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub done: usize,
    pub steps: usize,
}

/// The greatest is the one to do first.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub key: Key,
    /// How many steps of its chunk come before it.
    pub index: usize,
    pub action: Action,
}

impl Ord for Step {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.key, other.index).cmp(&(self.key, self.index))
    }
}

impl PartialOrd for Step {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Step {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Step {}

/// The first `len` bytes of `buffer`, which is replaced if it is shorter. Only the pages that are
/// then written take memory.
#[inline]
pub(super) fn room(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    if buffer.len() < len {
        *buffer = vec![0; len];
    }
    &mut buffer[..len]
}

#[derive(Default)]
#[expect(clippy::vec_box, reason = "a small call would feel the moving of a whole workspace")]
pub(super) struct Workspaces(Mutex<Vec<Box<Workspace>>>);

impl Workspaces {
    #[inline]
    pub fn take(&self) -> Box<Workspace> {
        lock(&self.0).pop().unwrap_or_default()
    }

    /// Only one keeps its large buffers, and that is the next to be taken.
    #[inline]
    pub fn put_back(&self, mut workspace: Box<Workspace>) {
        let mut spare = lock(&self.0);
        if spare.is_empty() {
            spare.push(workspace);
        } else if spare.len() < MAX_SPARE {
            workspace.course.steps.buffers.scratch = Vec::new();
            workspace.course.steps.buffers.stack = Vec::new();
            spare.insert(0, workspace);
        }
    }
}
