//! The whole tensors of a safetensors checkpoint, and where their bytes lie in its files.

use super::{output::Part, shard_header::Origin, split::Split};
use crate::{
    Error, Result,
    files::{MAX_HEADER, Tensor},
};
use std::{collections::BTreeMap, path::Path, sync::Arc};

pub(super) struct Model {
    /// The program's own.
    pub metadata: BTreeMap<String, String>,
    pub origin: Option<Origin>,
    pub tensors: BTreeMap<String, Stored>,
}

pub(super) struct Stored {
    /// Its shape is that of the whole.
    pub tensor: Tensor,
    pub place: Place,
}

pub(super) enum Place {
    /// It is not split, and starts at this offset in this file.
    Whole(Arc<Path>, u64),
    /// It is split along this axis.
    Split(usize, Split),
}

impl Stored {
    pub fn axis(&self) -> Option<usize> {
        match self.place {
            Place::Whole(..) => None,
            Place::Split(axis, _) => Some(axis),
        }
    }

    /// All its elements.
    pub fn joined(&self) -> Part {
        match &self.place {
            Place::Whole(path, start) => Part::run(path.clone(), *start, self.tensor.bytes()),
            Place::Split(_, split) => split.part(0..split.len()),
        }
    }
}

pub(super) fn describe(Tensor { dtype, shape, .. }: &Tensor, axis: Option<usize>) -> String {
    let split = axis.map_or("not split".into(), |axis| format!("split along axis {axis}"));
    format!("{shape:?} of {dtype}, {split}")
}

/// Refuses a header that no reader would open. Its first eight bytes give its length.
pub(super) fn check_header(header: &[u8]) -> Result<()> {
    let len = header.len() as u64 - 8;
    if len > MAX_HEADER {
        return Err(Error::invalid(format!(
            "the names of the tensors take a header of {len} bytes: safetensors allows {MAX_HEADER}"
        )));
    }
    Ok(())
}

impl Model {
    /// A line for each tensor.
    pub fn description(&self) -> impl Iterator<Item = String> {
        self.tensors.iter().map(|(name, stored)| {
            format!("{}: {}", name.escape_debug(), describe(&stored.tensor, stored.axis()))
        })
    }
}
