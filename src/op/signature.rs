//! What every rank must agree on about a call. It heads each frame, so checking it costs no trip.

use crate::element::{DType, ReduceOp, Wire, Wires};
use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

/// Which collective a call is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Collective {
    Join,
    Barrier,
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    AllGatherVarying,
    ReduceScatter,
    AllToAll,
    AllToAllVarying,
    Gather,
    Scatter,
    Average,
}

/// Indexed by discriminant.
const COLLECTIVES: [(Collective, &str); 13] = [
    (Collective::Join, "join"),
    (Collective::Barrier, "barrier"),
    (Collective::AllReduce, "all_reduce"),
    (Collective::Broadcast, "broadcast"),
    (Collective::Reduce, "reduce"),
    (Collective::AllGather, "all_gather"),
    (Collective::AllGatherVarying, "all_gather_varying"),
    (Collective::ReduceScatter, "reduce_scatter"),
    (Collective::AllToAll, "all_to_all"),
    (Collective::AllToAllVarying, "all_to_all_varying"),
    (Collective::Gather, "gather"),
    (Collective::Scatter, "scatter"),
    (Collective::Average, "average"),
];

impl Collective {
    /// The collective whose method has this name.
    pub fn named(name: &str) -> Option<Self> {
        COLLECTIVES.iter().find(|entry| entry.1 == name).map(|entry| entry.0)
    }
}

/// Where an argument lies in [`Signature::codes`]: its lowest bit, and how many it has. An argument
/// that the call lacks is 0, and any other is its value plus one.
#[derive(Clone, Copy)]
struct Field(u32, u32);

const COLLECTIVE: Field = Field(0, 5);
const SITE_WIRE: Field = Field(5, 3);
const DTYPE: Field = Field(8, 4);
const OP: Field = Field(12, 4);
const WIRE: Field = Field(16, 3);
const REFUSED: Field = Field(19, 1);
const ROOT: Field = Field(20, 16);
const LENGTHS: Field = Field(36, 28);

/// Any bits are a signature, since peers supply them. Whole words keep it in registers.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable, Serialize, Deserialize,
)]
#[repr(C)]
pub(crate) struct Signature {
    /// The call's place among those of its context. Joining is call 0.
    pub number: u64,
    bytes: u64,
    codes: u64,
}

impl Signature {
    #[inline]
    pub(crate) fn new(collective: Collective) -> Self {
        Self::zeroed().with(COLLECTIVE, collective as usize)
    }

    #[inline]
    pub(crate) fn data(self, dtype: DType, bytes: usize) -> Self {
        Self { bytes: bytes as u64, ..self.with(DTYPE, dtype as usize) }
    }

    #[inline]
    pub(crate) fn op(self, op: ReduceOp) -> Self {
        self.with(OP, op as usize)
    }

    #[inline]
    pub(crate) fn root(self, root: usize) -> Self {
        self.with(ROOT, root)
    }

    #[inline]
    pub(crate) fn wires(self, Wires { inside, between }: Wires) -> Self {
        let signed = if inside == Wire::Exact { self } else { self.with(WIRE, inside as usize) };
        if between == inside { signed } else { signed.with(SITE_WIRE, between as usize) }
    }

    /// A checksum of a list of lengths.
    pub(crate) fn lengths(self, lengths: impl Iterator<Item = usize>) -> Self {
        const ODD: usize = 0x9e37_79b9_7f4a_7c15;
        let mix = |hash: usize, len: usize| (hash.rotate_left(29) ^ len).wrapping_mul(ODD);
        self.with(LENGTHS, lengths.fold(1, mix) >> (usize::BITS - LENGTHS.1 + 1))
    }

    /// The same call, with its root in another numbering. A root that has no number there is kept.
    pub(crate) fn renumbered(self, number_of: impl Fn(usize) -> Option<usize>) -> Self {
        let Some(root) = self.get(ROOT).and_then(number_of) else { return self };
        let Field(shift, bits) = ROOT;
        Self { codes: self.codes & !(((1 << bits) - 1) << shift), ..self }.with(ROOT, root)
    }

    pub(crate) fn refused(self) -> Self {
        self.with(REFUSED, 0)
    }

    #[inline]
    pub(crate) fn numbered(self, number: u64) -> Self {
        Self { number, ..self }
    }

    #[inline]
    fn with(self, Field(shift, bits): Field, value: usize) -> Self {
        Self { codes: self.codes | ((value as u64).min((1 << bits) - 2) + 1) << shift, ..self }
    }

    fn get(&self, Field(shift, bits): Field) -> Option<usize> {
        ((self.codes >> shift & ((1 << bits) - 1)) as usize).checked_sub(1)
    }

    fn choice<T: Copy>(&self, field: Field, choices: &[T]) -> Option<T> {
        choices.get(self.get(field)?).copied()
    }

    pub(crate) fn name(&self) -> &'static str {
        self.choice(COLLECTIVE, &COLLECTIVES).map_or("an unknown call", |entry| entry.1)
    }

    /// `all_reduce #412`
    pub(crate) fn title(&self) -> String {
        let name = self.name();
        match self.number {
            0 => format!("the {name}"),
            number => format!("{name} #{number}"),
        }
    }

    /// `1024 × f32 with Sum`, unless the call has no arguments.
    pub(crate) fn arguments(&self) -> Option<String> {
        let mut arguments = String::new();
        if let Some(dtype) = self.choice(DTYPE, &DType::ALL) {
            arguments += &if self.get(COLLECTIVE) == Some(Collective::AllToAllVarying as usize) {
                dtype.to_string()
            } else {
                format!("{} × {dtype}", self.bytes / dtype.size() as u64)
            };
        }
        if let Some(op) = self.choice(OP, &ReduceOp::ALL) {
            arguments += &format!(" with {op:?}");
        }
        if let Some(root) = self.get(ROOT) {
            let or_more = if root == (1 << ROOT.1) - 2 { " or more" } else { "" };
            arguments += &format!(" with root {root}{or_more}");
        }
        if let Some(wire) = self.choice(WIRE, &Wire::ALL) {
            arguments += &format!(" over the {wire} wire format");
        }
        if let Some(wire) = self.choice(SITE_WIRE, &Wire::ALL) {
            arguments += &format!(" with the {wire} wire format between sites");
        }
        if let Some(checksum) = self.get(LENGTHS) {
            arguments += &format!(" in parts whose lengths have checksum {checksum:07x}");
        }
        Some(arguments).filter(|arguments| !arguments.is_empty())
    }

    /// What a rank did: `passed 1024 × f32 with Sum`, or `called barrier #3`.
    pub(crate) fn describe(&self, with_title: bool) -> String {
        let refusal = if self.get(REFUSED).is_some() { " (refused there as invalid)" } else { "" };
        match self.arguments() {
            None => format!("called {}{refusal}", self.title()),
            Some(arguments) if with_title => {
                format!("called {} on {arguments}{refusal}", self.title())
            }
            Some(arguments) => format!("passed {arguments}{refusal}"),
        }
    }
}
