//! Cuts parameters into blocks, and places those on servers: a pure function.

use super::{Parameter, fill::hash};
use crate::{Error, Result};
use std::{collections::HashMap, fmt, ops::Range};

const MIN_BLOCK: usize = 1024;
const MAX_BLOCK: usize = 1 << 20;
const MAX_ROW: usize = 1 << 28;
const MAX_ELEMENTS: usize = 1 << 40;
/// Checkpoints keep the optimizer's state under names that start with this.
pub(super) const STATE_PREFIX: &str = "optimizer/";

/// How blocks are dealt to servers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// To each server in turn, which is the most even.
    #[default]
    InTurn,
    /// By a hash of the block's name, such as `w.block3`, so that no parameter moves another's. It
    /// is the same in every process and release.
    ByHash,
}

/// Whole rows of one parameter, which one server holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// The parameter's place in the list.
    pub parameter: usize,
    /// Which of its elements, in row-major order.
    pub elements: Range<usize>,
    /// The server's place among the servers.
    pub server: usize,
}

/// Where each part of each parameter lies. It prints as a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockPlan {
    pub(super) cuts: Vec<Cut>,
    pub(super) blocks: Vec<Block>,
    pub(super) servers: usize,
    numbers: HashMap<String, usize>,
}

/// One parameter in a plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Cut {
    pub name: String,
    pub shape: Vec<usize>,
    pub is_table: bool,
    pub len: usize,
    /// The elements in a row.
    pub width: usize,
    block_rows: usize,
    pub blocks: Range<usize>,
}

impl Cut {
    fn new(parameter: &Parameter, servers: usize, first: usize) -> Result<Self, String> {
        let Parameter { name, shape, is_table, .. } = parameter;
        let product = |sizes: &[usize]| sizes.iter().fold(1, |n: usize, &m| n.saturating_mul(m));
        let len = product(shape);
        let width = product(shape.get(1..).unwrap_or_default());
        if name == "__metadata__" || name.starts_with(STATE_PREFIX) {
            return Err("a name that checkpoints keep for themselves".into());
        }
        if len == 0 || len > MAX_ELEMENTS || width > MAX_ROW {
            return Err(format!(
                "shape {shape:?}: expected 1 to {MAX_ELEMENTS} elements, and at most {MAX_ROW} in a row"
            ));
        }
        let parts = (len / MIN_BLOCK).clamp(1, servers);
        let block_rows = len.div_ceil(parts).div_ceil(width).min(MAX_BLOCK / width).max(1);
        let blocks = first..first + (len / width).div_ceil(block_rows);
        let name = name.clone();
        let shape = shape.clone();
        Ok(Self { name, shape, is_table: *is_table, len, width, block_rows, blocks })
    }

    pub fn rows(&self) -> usize {
        self.len / self.width
    }

    /// The block that holds a row, and the row's elements in it.
    pub fn locate(&self, row: usize) -> (usize, Range<usize>) {
        let start = row % self.block_rows * self.width;
        (self.blocks.start + row / self.block_rows, start..start + self.width)
    }
}

impl BlockPlan {
    pub(super) fn new(list: &[Parameter], servers: usize, placement: Placement) -> Result<Self> {
        if servers == 0 {
            return Err(Error::invalid("there are 0 servers: expected at least 1"));
        }
        let mut plan = Self { cuts: vec![], blocks: vec![], servers, numbers: HashMap::new() };
        let mut total = 0;
        for (parameter, listed @ Parameter { name, .. }) in list.iter().enumerate() {
            let refuse = |problem| Error::invalid(format!("parameter {name:?} has {problem}"));
            let cut = Cut::new(listed, servers, plan.blocks.len()).map_err(refuse)?;
            total += cut.len;
            if total > MAX_ELEMENTS {
                return Err(refuse(format!("taken the model past {MAX_ELEMENTS} elements")));
            }
            if plan.numbers.insert(name.clone(), parameter).is_some() {
                return Err(refuse("been registered twice".into()));
            }
            let size = cut.block_rows * cut.width;
            for (part, start) in (0..cut.len).step_by(size).enumerate() {
                let server = match placement {
                    Placement::InTurn => plan.blocks.len(),
                    Placement::ByHash => hash(&format!("{name}.block{part}")) as usize,
                } % servers;
                let elements = start..cut.len.min(start + size);
                plan.blocks.push(Block { parameter, elements, server });
            }
            plan.cuts.push(cut);
        }
        Ok(plan)
    }

    /// In the order of the parameters, and of their elements.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    pub(super) fn find(&self, name: &str) -> Result<(usize, &Cut)> {
        let found = self.numbers.get(name).map(|&parameter| (parameter, &self.cuts[parameter]));
        found.ok_or_else(|| Error::invalid(format!("there is no parameter {name:?}")))
    }

    pub(super) fn blocks_of(&self, parameter: usize) -> &[Block] {
        &self.blocks[self.cuts[parameter].blocks.clone()]
    }

    /// The numbers of the blocks of a parameter that one server holds.
    pub(super) fn held(&self, parameter: usize, server: usize) -> impl Iterator<Item = usize> {
        self.cuts[parameter]
            .blocks
            .clone()
            .filter(move |&block| self.blocks[block].server == server)
    }

    pub(super) fn server_of(&self, parameter: usize, row: usize) -> usize {
        self.blocks[self.cuts[parameter].locate(row).0].server
    }
}

impl fmt::Display for BlockPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "server  elements  block")?;
        for (parameter, Cut { name, width, .. }) in self.cuts.iter().enumerate() {
            for (part, Block { elements, server, .. }) in
                self.blocks_of(parameter).iter().enumerate()
            {
                let len = elements.len();
                let rows = elements.start / width..elements.end / width;
                let name = name.escape_debug();
                writeln!(f, "{server:>6}  {len:>8}  {name}.block{part}, rows {rows:?}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(
        shapes: &[(&str, &[usize])],
        servers: usize,
        placement: Placement,
    ) -> Result<BlockPlan> {
        let list: Vec<_> =
            shapes.iter().map(|&(name, shape)| Parameter::dense(name, shape)).collect();
        BlockPlan::new(&list, servers, placement)
    }

    #[test]
    fn blocks_are_whole_rows_of_bounded_size() {
        let cases: [(&[usize], usize, Vec<usize>); 13] = [
            (&[3, 5], 10, vec![15]),
            (&[1024], 10, vec![1024]),
            (&[28, 784], 10, [vec![2352; 9], vec![784]].concat()),
            (&[8, 1020], 10, vec![2040; 4]),
            (&[800, 10], 10, [vec![1150; 6], vec![1100]].concat()),
            (&[2047], 2, vec![2047]),
            (&[2049], 2, vec![1025, 1024]),
            (&[5, 4096], 4, vec![8192, 8192, 4096]),
            (&[1, 100_000], 4, vec![100_000]),
            (&[], 4, vec![1]),
            (&[(1 << 20) + 1], 1, vec![1 << 20, 1]),
            (&[2100, 1000], 2, vec![1_048_000, 1_048_000, 4000]),
            (&[2, 3, 1 << 19], 1, vec![3 << 19; 2]),
        ];
        for (shape, servers, expected) in cases {
            let blocks = plan(&[("w", shape)], servers, Placement::InTurn).unwrap().blocks;
            let found: Vec<_> = blocks.iter().map(|block| block.elements.len()).collect();
            assert_eq!(found, expected, "{shape:?}");
        }
    }

    #[test]
    fn blocks_go_in_turn_or_by_a_hash_that_never_changes() {
        let shapes: [(_, &[_]); 2] = [("w1", &[7]), ("w10", &[3, 1024])];
        assert_eq!(
            plan(&shapes, 3, Placement::InTurn).unwrap().to_string(),
            "server  elements  block
     0         7  w1.block0, rows 0..7
     1      1024  w10.block0, rows 0..1
     2      1024  w10.block1, rows 1..2
     0      1024  w10.block2, rows 2..3\n"
        );
        let hashed = plan(&shapes, 1000, Placement::ByHash).unwrap().blocks;
        assert_eq!(
            hashed.iter().map(|block| block.server).collect::<Vec<_>>(),
            [517, 308, 842, 241]
        );
    }

    #[test]
    fn a_bad_parameter_is_named() {
        let cases: [(&[(_, &[_])], _); 5] = [
            (&[("w", &[2]), ("w", &[2])], "\"w\" has been registered twice"),
            (&[("w", &[2, 0])], "\"w\" has shape [2, 0]"),
            (&[("w", &[usize::MAX, 2])], "\"w\" has shape [18446744073709551615, 2]"),
            (&[("a", &[1]), ("b", &[1 << 40])], "\"b\" has taken the model past"),
            (&[("optimizer/w", &[1])], "\"optimizer/w\" has a name that checkpoints keep"),
        ];
        for (shapes, expected) in cases {
            let message = plan(shapes, 2, Placement::InTurn).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
