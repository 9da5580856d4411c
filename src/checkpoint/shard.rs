//! One rank's file in a folder of safetensors shards.

use super::{
    errors::{bad, unreadable},
    split::{MAX_RANKS, share},
};
use crate::{
    Element, Error, Result,
    element::{Bytes, DType},
    files::{Dtype, Format, Tensor, TensorFile, header, replace},
};
use std::{
    cmp::Reverse, collections::BTreeMap, fmt, fs::File, io::Write, ops::Range,
    os::unix::fs::FileExt, path::Path,
};

const FORMAT: Format = Format("shards", 1);
const OURS: &str = "tierce.";
const RANK: &str = "tierce.rank";
const RANKS: &str = "tierce.ranks";
const AXIS: &str = "tierce.axis.";

pub(super) fn file_name(rank: usize) -> String {
    format!("rank-{rank:05}.safetensors")
}

/// All that a shard's header says.
#[derive(Clone, Default)]
pub(super) struct Contents {
    pub rank: usize,
    pub ranks: usize,
    /// The program's own.
    pub metadata: BTreeMap<String, String>,
    /// Each with its split axis, by name.
    pub tensors: BTreeMap<String, (Tensor, Option<usize>)>,
}

impl Contents {
    /// Also gives the file, and where each tensor starts in it.
    pub fn open(path: &Path, rank: usize) -> Result<(Self, File, BTreeMap<String, u64>)> {
        let (file, TensorFile { mut metadata, tensors }) =
            TensorFile::open(path, FORMAT).map_err(|problem| bad(path, problem))?;
        let mut number = |key: &str, range: Range<usize>| {
            let parse = |text: String| {
                let refuse =
                    || bad(path, format!("its {key:?} is {text:?}: expected one of {range:?}"));
                text.parse().ok().filter(|number| range.contains(number)).ok_or_else(refuse)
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
            let axis = number(&format!("{AXIS}{}", tensor.name), 0..tensor.shape.len())?;
            starts.insert(tensor.name.clone(), start);
            contents.tensors.insert(tensor.name.clone(), (tensor, axis));
        }
        Ok((Self { metadata, ..contents }, file, starts))
    }

    /// Why this is not of the same checkpoint as rank 0's, as far as the metadata shows.
    pub fn check_against(&self, first: &Self) -> Result<(), String> {
        let mut keys = self.metadata.keys().chain(first.metadata.keys());
        if self.ranks != first.ranks {
            Err(format!(
                "it is one of {} shards, but rank 0's is one of {}",
                self.ranks, first.ranks
            ))
        } else if let Some(key) =
            keys.find(|&key| self.metadata.get(key) != first.metadata.get(key))
        {
            let shown =
                |of: &Self| of.metadata.get(key).map_or("missing".into(), |v| format!("{v:?}"));
            Err(format!("its {key:?} is {}, but rank 0's is {}", shown(self), shown(first)))
        } else {
            Ok(())
        }
    }

    /// Also gives the tensors in the order in which their data must follow: wide elements first, so
    /// that all are aligned.
    pub fn encode(&self) -> (Vec<u8>, Vec<Tensor>) {
        let mut metadata = self.metadata.clone();
        let axes =
            self.tensors.iter().filter_map(|(name, t)| Some((format!("{AXIS}{name}"), t.1?)));
        let numbers =
            [(RANK.into(), self.rank), (RANKS.into(), self.ranks)].into_iter().chain(axes);
        metadata.extend(numbers.map(|(key, number)| (key, number.to_string())));
        let mut tensors: Vec<_> = self.tensors.values().map(|(tensor, _)| tensor.clone()).collect();
        tensors.sort_by_key(|tensor| Reverse(tensor.dtype.bitsize()));
        (header(FORMAT, &metadata, &tensors), tensors)
    }
}

fn dtype<T: Element>() -> Dtype {
    match T::DTYPE {
        DType::F16 => Dtype::F16,
        DType::Bf16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::I8 => Dtype::I8,
        DType::U8 => Dtype::U8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::U32 => Dtype::U32,
        DType::I64 => Dtype::I64,
        DType::U64 => Dtype::U64,
        DType::Bool => Dtype::BOOL,
    }
}

/// One rank's part of a model that is split over ranks, as `rank-00003.safetensors` in a folder
/// that [`Resharding`](crate::Resharding) can rewrite for another number of ranks.
///
/// ```
/// use tierce::Shard;
///
/// # let (folder, rank, ranks) = (tempfile::tempdir().unwrap(), 0, 1);
/// let columns = Shard::share(1000, rank, ranks).len();
/// let mut shard = Shard::new(rank, ranks)?;
/// shard.insert("weight", &[64, columns], Some(1), &vec![0.5f32; 64 * columns])?;
/// shard.set_metadata("step", "300")?;
/// shard.save(&folder)?;
///
/// let weight: Vec<f32> = Shard::load(&folder, rank, ranks)?.get("weight", &[64, columns])?;
/// # Ok::<(), tierce::Error>(())
/// ```
#[derive(Clone)]
pub struct Shard {
    contents: Contents,
    data: BTreeMap<String, Vec<u8>>,
}

impl Shard {
    /// An empty one.
    ///
    /// # Errors
    /// Unless `rank` is below `ranks`, and that is at most 16,384.
    pub fn new(rank: usize, ranks: usize) -> Result<Self> {
        if rank >= ranks || ranks > MAX_RANKS {
            return Err(Error::invalid(format!(
                "there is no shard {rank} of {ranks}: expected a rank below a count of at most {MAX_RANKS}"
            )));
        }
        Ok(Self {
            contents: Contents { rank, ranks, ..Contents::default() },
            data: BTreeMap::new(),
        })
    }

    /// A rank's part of an axis of `len`, as resharding deals it: `len / ranks` rounded up to each,
    /// and the rest to the last.
    pub fn share(len: usize, rank: usize, ranks: usize) -> Range<usize> {
        share(len, rank, ranks)
    }

    /// Copies in this rank's part of a tensor that is split along `axis`, or with `None` a tensor that
    /// is the same on every rank.
    ///
    /// # Errors
    /// If the shape does not fit the values or lacks the axis, or if the name is taken.
    pub fn insert<T: Element>(
        &mut self,
        name: &str,
        shape: &[usize],
        axis: Option<usize>,
        values: &[T],
    ) -> Result<()> {
        let len = shape.iter().try_fold(1, |len: usize, &size| len.checked_mul(size));
        let problem = if len != Some(values.len()) {
            format!("{} values for a shape of {shape:?}", values.len())
        } else if let Some(axis) = axis.filter(|&axis| axis >= shape.len()) {
            format!("no axis {axis} in its shape of {shape:?}")
        } else if name == "__metadata__" || self.data.contains_key(name) {
            "a name that is taken".into()
        } else {
            let tensor = Tensor { name: name.into(), dtype: dtype::<T>(), shape: shape.into() };
            self.contents.tensors.insert(name.into(), (tensor, axis));
            self.data.insert(name.into(), bytemuck::cast_slice(values).into());
            return Ok(());
        };
        Err(Error::invalid(format!("tensor {name:?} has {problem}")))
    }

    /// A tensor's values.
    ///
    /// # Errors
    /// If there is none of that name, type and shape.
    pub fn get<T: Element>(&self, name: &str, shape: &[usize]) -> Result<Vec<T>> {
        let rank = self.contents.rank;
        let expected = dtype::<T>();
        let problem = match self.contents.tensors.get(name) {
            None => format!("no tensor {name:?}"),
            Some((found, _)) if found.dtype != expected || found.shape != shape => format!(
                "{name:?} as {:?} of {}: expected {shape:?} of {expected}",
                found.shape, found.dtype
            ),
            Some(_) => {
                let mut values = vec![T::default(); shape.iter().product()];
                Bytes::new(&mut values).0.copy_from_slice(&self.data[name]);
                return Ok(values);
            }
        };
        Err(Error::invalid(format!("the shard of rank {rank} has {problem}")))
    }

    /// Notes something that is the same on every rank. Note the step, and shards of different steps
    /// cannot be mixed unseen.
    ///
    /// # Errors
    /// If the key starts with `tierce.`.
    pub fn set_metadata(&mut self, key: &str, value: impl ToString) -> Result<()> {
        if key.starts_with(OURS) {
            return Err(Error::invalid(format!(
                "the key {key:?} starts with {OURS:?}, which is taken"
            )));
        }
        self.contents.metadata.insert(key.into(), value.to_string());
        Ok(())
    }

    /// What was noted under `key`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.contents.metadata.get(key).map(String::as_str)
    }

    /// Writes this rank's file, whole or not at all. A kill may come between two ranks' files, so give
    /// each checkpoint a folder of its own.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let path = folder.as_ref().join(file_name(self.contents.rank));
        let (header, tensors) = self.contents.encode();
        let mut all = [&header].into_iter().chain(tensors.iter().map(|t| &self.data[&t.name]));
        replace(&path, |mut file| all.try_for_each(|bytes| file.write_all(bytes)))
            .map_err(|cause| Error::system(&format!("save {path:?}"), cause))
    }

    /// Reads the file of rank `rank`.
    ///
    /// # Errors
    /// If it is missing or damaged, was saved for another number of ranks, or disagrees with rank 0's
    /// where that is in the same folder.
    pub fn load(folder: impl AsRef<Path>, rank: usize, ranks: usize) -> Result<Self> {
        let [first_path, path] = [0, rank].map(|rank| folder.as_ref().join(file_name(rank)));
        let mut shard = Self::new(rank, ranks)?;
        let first = Contents::open(&first_path, 0).ok();
        let check_count = |path, saved| {
            if saved == ranks {
                Ok(())
            } else {
                Err(bad(
                    path,
                    format!("it is one of {saved} shards, not {ranks}: run `tierce reshard`"),
                ))
            }
        };
        first.iter().try_for_each(|first| check_count(&first_path, first.0.ranks))?;
        let (contents, file, starts) = Contents::open(&path, rank)?;
        check_count(&path, contents.ranks)?;
        first
            .iter()
            .try_for_each(|first| contents.check_against(&first.0))
            .map_err(|e| bad(&path, e))?;
        for (name, start) in starts {
            let mut bytes = vec![0; contents.tensors[&name].0.bytes() as usize];
            file.read_exact_at(&mut bytes, start).map_err(unreadable(&path))?;
            shard.data.insert(name, bytes);
        }
        Ok(Self { contents, ..shard })
    }
}

impl fmt::Debug for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Contents { rank, ranks, tensors, .. } = &self.contents;
        write!(f, "shard {rank} of {ranks} with {:?}", tensors.keys())
    }
}
