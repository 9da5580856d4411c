//! One rank's file in a folder of safetensors shards.

use super::{
    errors::{bad, unreadable},
    shard_header::{Contents, OURS, file_name},
    split::{MAX_RANKS, share},
};
use crate::{
    Element, Error, Result,
    element::{Bytes, DType},
    files::{Dtype, Tensor, replace},
    limits::check_file_size,
};
use std::{collections::BTreeMap, fmt, io::Write, ops::Range, os::unix::fs::FileExt, path::Path};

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
        check_file_size(all.clone().map(|bytes| bytes.len() as u64).sum())
            .and_then(|()| {
                replace(&path, |mut file| all.try_for_each(|bytes| file.write_all(bytes)))
            })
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
