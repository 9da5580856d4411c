//! What every rank must agree on about a call. It heads each frame, so checking it costs no trip.

use crate::element::{DType, ReduceOp};
use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    Join,
    Barrier,
    AllReduce,
    Broadcast,
}

/// Indexed by discriminant.
const NAMES: [&str; 4] = ["join", "barrier", "all_reduce", "broadcast"];

/// The code of an argument that the call does not have.
const ABSENT: u8 = u8::MAX;

/// Any bits are a signature, since peers supply them.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable, Serialize, Deserialize,
)]
#[repr(C)]
pub(crate) struct Signature {
    /// The call's place among those of its context. Joining is call 0.
    pub number: u64,
    bytes: u64,
    root: u32,
    collective: u8,
    dtype: u8,
    op: u8,
    has_root: u8,
}

impl Signature {
    #[inline]
    pub(crate) fn new(collective: Collective) -> Self {
        Self { collective: collective as u8, dtype: ABSENT, op: ABSENT, ..Self::zeroed() }
    }

    #[inline]
    pub(crate) fn data(self, dtype: DType, bytes: usize) -> Self {
        Self { dtype: dtype as u8, bytes: bytes as u64, ..self }
    }

    #[inline]
    pub(crate) fn op(self, op: ReduceOp) -> Self {
        Self { op: op as u8, ..self }
    }

    #[inline]
    pub(crate) fn root(self, root: usize) -> Self {
        Self { root: root.try_into().unwrap_or(u32::MAX), has_root: 1, ..self }
    }

    /// `all_reduce #412`
    pub(crate) fn title(&self) -> String {
        let name = NAMES.get(usize::from(self.collective)).unwrap_or(&"an unknown call");
        match self.number {
            0 => format!("the {name}"),
            number => format!("{name} #{number}"),
        }
    }

    /// What a rank did: `passed 1024 × f32 with Sum`, or `called barrier #3`.
    pub(crate) fn describe(&self, with_title: bool) -> String {
        let mut arguments = String::new();
        if let Some(dtype) = DType::ALL.get(usize::from(self.dtype)) {
            arguments += &format!("{} × {dtype}", self.bytes / dtype.size() as u64);
        }
        if let Some(op) = ReduceOp::ALL.get(usize::from(self.op)) {
            arguments += &format!(" with {op:?}");
        }
        if self.has_root != 0 {
            arguments += &format!(" with root {}", self.root);
        }
        match (with_title, arguments.is_empty()) {
            (false, _) => format!("passed {arguments}"),
            (true, true) => format!("called {}", self.title()),
            (true, false) => format!("called {} on {arguments}", self.title()),
        }
    }
}
