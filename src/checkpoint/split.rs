//! A tensor that lies in several files, and the rule by which it is shared among ranks.

use super::output::{Part, Strip};
use crate::{Error, Result};
use std::{ops::Range, path::Path, sync::Arc};

/// As many as a job can have.
pub(super) const MAX_RANKS: usize = 1 << 14;

/// Each rank has `len / ranks` rounded up, and the last has the rest.
pub(super) fn share(len: usize, rank: usize, ranks: usize) -> Range<usize> {
    let bound = |rank: usize| len.div_ceil(ranks.max(1)).saturating_mul(rank).min(len);
    bound(rank)..bound(rank.saturating_add(1))
}

pub(super) fn counted(ranks: usize) -> String {
    format!("{ranks} rank{}", if ranks == 1 { "" } else { "s" })
}

/// Counts a negative axis from the end, as NumPy does. Returns `None` if the shape lacks the axis.
pub(super) fn axis_of(shape: &[usize], axis: i64) -> Option<usize> {
    let from_start = if axis < 0 { axis + shape.len() as i64 } else { axis };
    usize::try_from(from_start).ok().filter(|&axis| axis < shape.len())
}

pub(super) fn leaves_none_empty(len: usize, ranks: usize) -> bool {
    !share(len, ranks - 1, ranks).is_empty()
}

/// Each of `lengths` comes with what it counts.
pub(super) fn check_ranks(lengths: &[(usize, String)], ranks: usize) -> Result<()> {
    let unfit = |ranks| lengths.iter().find(|(len, _)| !leaves_none_empty(*len, ranks));
    let Some((len, what)) = unfit(ranks) else { return Ok(()) };
    let works = |&ranks: &usize| unfit(ranks).is_none();
    let advice = match ((1..ranks).rfind(works), (ranks..=MAX_RANKS).find(works)) {
        (Some(fewer), Some(more)) => format!("the nearest counts that work are {fewer} and {more}"),
        (Some(only), None) | (None, Some(only)) => {
            format!("the nearest count that works is {only}")
        }
        (None, None) => "no count works".into(),
    };
    let each = len.div_ceil(ranks);
    Err(Error::invalid(format!(
        "{len} {what} on {ranks} ranks, {each} to a rank, leave the last with none: {advice}"
    )))
}

/// To its files, it is rows that each hold a run of columns.
pub(super) struct Split {
    rows: u64,
    column_bits: u64,
    /// Each file, where its elements start, and its columns.
    shards: Vec<(Arc<Path>, u64, Range<usize>)>,
}

impl Split {
    /// `shape` is that of any shard, whose size has been checked against its file's.
    pub fn new(shape: &[usize], axis: usize, element_bits: usize) -> Self {
        let product =
            |sizes: &[usize]| sizes.iter().fold(1, |n: u64, &m| n.saturating_mul(m as u64));
        let column_bits = product(&shape[axis + 1..]).saturating_mul(element_bits as u64);
        let rows = product(&shape[..axis]);
        // An empty tensor's other sizes may be anything.
        let (rows, column_bits) =
            if rows.min(column_bits) == 0 { (0, 0) } else { (rows, column_bits) };
        Self { rows, column_bits, shards: Vec::new() }
    }

    pub fn push(&mut self, path: Arc<Path>, start: u64, columns: usize) {
        let first = self.len();
        self.shards.push((path, start, first..first.saturating_add(columns)));
    }

    pub fn len(&self) -> usize {
        self.shards.last().map_or(0, |shard| shard.2.end)
    }

    /// Whether this many columns take a whole number of bytes, which 4-bit elements may not.
    pub fn fills_bytes(&self, columns: usize) -> bool {
        (columns as u64 * self.column_bits).is_multiple_of(8)
    }

    /// The elements of a new shard.
    pub fn part(&self, wanted: Range<usize>) -> Part {
        let first = self.shards.partition_point(|shard| shard.2.end <= wanted.start);
        let holders = self.shards[first..].iter().take_while(|shard| shard.2.start < wanted.end);
        let bytes = |columns: usize| columns as u64 * self.column_bits / 8;
        let strips = holders.map(|(path, start, held)| {
            let common = held.start.max(wanted.start)..held.end.min(wanted.end);
            let start = start + bytes(common.start - held.start);
            Strip { path: path.clone(), start, len: bytes(common.len()), stride: bytes(held.len()) }
        });
        Part::Rows(self.rows, strips.collect())
    }
}
