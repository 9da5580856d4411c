//! The name and the header of a safetensors shard.

use super::{
    errors::bad,
    split::{MAX_RANKS, axis_of},
    text::{count, whole_number},
};
use crate::{
    Result,
    files::{Format, Tensor, TensorFile, header},
};
use serde_json::{Map, Value};
use std::{cmp::Reverse, collections::BTreeMap, fs::File, ops::Range, path::Path};

const FORMAT: Format = Format("shards", 1);
pub(super) const OURS: &str = "tierce.";
const RANK: &str = "tierce.rank";
const RANKS: &str = "tierce.ranks";
const AXIS: &str = "tierce.axis.";
const WEIGHTS: &str = "tierce.hugging_face.weights";
const INDEX: &str = "tierce.hugging_face.index";

pub(super) fn file_name(rank: usize) -> String {
    format!("rank-{rank:05}.safetensors")
}

pub(super) fn is_shard(name: &str) -> bool {
    let digits = name.strip_prefix("rank-").and_then(|rest| rest.strip_suffix(".safetensors"));
    digits.is_some_and(|digits| !digits.is_empty() && digits.bytes().all(|b| b.is_ascii_digit()))
}

/// Puts tensors in the order of their data: wide elements first, so that all are aligned.
pub(super) fn align(tensors: &mut [Tensor]) {
    tensors.sort_by_key(|tensor| Reverse(tensor.dtype.bitsize()));
}

/// What shards remember of the Hugging Face model that they were split from.
#[derive(Clone)]
pub(super) struct Origin {
    /// The name of its weights without `.safetensors`, such as `model`.
    pub stem: String,
    /// If it had an index, all of that but the tensors' places and their total size.
    pub index: Option<Map<String, Value>>,
}

impl Origin {
    /// Takes it out of a shard's metadata.
    fn take(metadata: &mut BTreeMap<String, String>) -> Result<Option<Self>, String> {
        let index = metadata.remove(INDEX).map(|text| serde_json::from_str(&text)).transpose();
        let index = index.map_err(|cause| format!("its {INDEX:?} is no JSON object: {cause}"))?;
        let Some(name) = metadata.remove(WEIGHTS) else {
            return index
                .map_or(Ok(None), |_| Err(format!("it has {INDEX:?} without {WEIGHTS:?}")));
        };
        match name.strip_suffix(".safetensors") {
            Some(stem) if !stem.contains(['/', '\0']) => {
                Ok(Some(Self { stem: stem.into(), index }))
            }
            _ => {
                Err(format!("its {WEIGHTS:?} is {name:?}: expected a name like model.safetensors"))
            }
        }
    }
}

/// All that a shard's header says.
#[derive(Clone, Default)]
pub(super) struct Contents {
    pub rank: usize,
    pub ranks: usize,
    /// The program's own.
    pub metadata: BTreeMap<String, String>,
    pub origin: Option<Origin>,
    /// Each with its split axis, by name.
    pub tensors: BTreeMap<String, (Tensor, Option<usize>)>,
}

/// Takes a tensor's split axis out of a shard's metadata.
fn take_axis(
    metadata: &mut BTreeMap<String, String>,
    tensor: &Tensor,
) -> Result<Option<usize>, String> {
    let Tensor { name, shape, .. } = tensor;
    let key = format!("{AXIS}{name}");
    let Some(text) = metadata.remove(&key) else { return Ok(None) };
    match whole_number(&text).and_then(|axis| axis_of(shape, axis)) {
        None => Err(format!("its {key:?} is {text:?}, which is no axis of the shape {shape:?}")),
        axis => Ok(axis),
    }
}

impl Contents {
    /// Also gives the file, and where each tensor starts in it.
    pub fn open(path: &Path, rank: usize) -> Result<(Self, File, BTreeMap<String, u64>)> {
        let (file, TensorFile { mut metadata, tensors }) =
            TensorFile::open(path, FORMAT).map_err(|problem| bad(path, problem))?;
        let mut number = |key: &str, range: Range<usize>| {
            let parse = |text: String| {
                let expected = format!("a whole number from {} to {}", range.start, range.end - 1);
                let refuse = || bad(path, format!("its {key:?} is {text:?}: expected {expected}"));
                count(&text).filter(|number| range.contains(number)).ok_or_else(refuse)
            };
            metadata.remove(key).map(parse).transpose()
        };
        let lacks = |key| bad(path, format!("its metadata lacks {key:?}"));
        let ranks = number(RANKS, 1..MAX_RANKS + 1)?.ok_or_else(|| lacks(RANKS))?;
        let own = number(RANK, 0..ranks)?.ok_or_else(|| lacks(RANK))?;
        if own != rank {
            return Err(bad(path, format!("it was saved by rank {own}")));
        }
        let mut contents = Self { rank, ranks, ..Self::default() };
        let mut starts = BTreeMap::new();
        for (tensor, start) in tensors {
            let axis = take_axis(&mut metadata, &tensor).map_err(|problem| bad(path, problem))?;
            starts.insert(tensor.name.clone(), start);
            contents.tensors.insert(tensor.name.clone(), (tensor, axis));
        }
        let origin = Origin::take(&mut metadata).map_err(|problem| bad(path, problem))?;
        Ok((Self { metadata, origin, ..contents }, file, starts))
    }

    /// Refuses a key that looks like ours but has no meaning. It may be a misspelt axis, and
    /// resharding would then leave that tensor whole.
    pub fn check_keys(&self) -> Result<(), String> {
        let Some(key) = self.metadata.keys().find(|key| key.starts_with(OURS)) else {
            return Ok(());
        };
        Err(match key.strip_prefix(AXIS) {
            Some(name) => format!("its metadata has {key:?}, but it has no tensor {name:?}"),
            None => format!(
                "its metadata has {key:?}, which this release does not know: \
                 a key of your own must not start with {OURS:?}"
            ),
        })
    }

    /// The metadata that is the same in every shard of a checkpoint, and stays through resharding.
    fn common_metadata(&self) -> BTreeMap<String, String> {
        let mut metadata = self.metadata.clone();
        if let Some(Origin { stem, index }) = &self.origin {
            metadata.insert(WEIGHTS.into(), format!("{stem}.safetensors"));
            if let Some(index) = index {
                metadata.insert(INDEX.into(), Value::Object(index.clone()).to_string());
            }
        }
        metadata
    }

    /// Why this is not of the same checkpoint as rank 0's, as far as the metadata shows.
    pub fn check_against(&self, first: &Self) -> Result<(), String> {
        let own = self.common_metadata();
        let expected = first.common_metadata();
        let mut keys = own.keys().chain(expected.keys());
        if self.ranks != first.ranks {
            Err(format!(
                "it is one of {} shards, but rank 0's is one of {}",
                self.ranks, first.ranks
            ))
        } else if let Some(key) = keys.find(|&key| own.get(key) != expected.get(key)) {
            let shown =
                |of: &BTreeMap<_, _>| of.get(key).map_or("missing".into(), |v| format!("{v:?}"));
            Err(format!("its {key:?} is {}, but rank 0's is {}", shown(&own), shown(&expected)))
        } else {
            Ok(())
        }
    }

    /// Also gives the tensors in the order in which their data must follow.
    pub fn encode(&self) -> (Vec<u8>, Vec<Tensor>) {
        let mut metadata = self.common_metadata();
        let axes =
            self.tensors.iter().filter_map(|(name, t)| Some((format!("{AXIS}{name}"), t.1?)));
        let numbers =
            [(RANK.into(), self.rank), (RANKS.into(), self.ranks)].into_iter().chain(axes);
        metadata.extend(numbers.map(|(key, number)| (key, number.to_string())));
        let mut tensors: Vec<_> = self.tensors.values().map(|(tensor, _)| tensor.clone()).collect();
        align(&mut tensors);
        (header(FORMAT, &metadata, &tensors), tensors)
    }
}
