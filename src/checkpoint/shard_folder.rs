//! A folder of safetensors shards, as `Shard` saves them.

use super::{
    errors::{bad, unreadable},
    listing::{Found, Listing},
    output::{Output, Part, are_equal},
    shard::{Contents, file_name},
    split::{Split, check_ranks, counted, share},
};
use crate::{Result, files::Tensor};
use std::{collections::BTreeMap, path::Path, sync::Arc};

pub(super) fn is_shard(name: &str) -> bool {
    let digits = name.strip_prefix("rank-").and_then(|rest| rest.strip_suffix(".safetensors"));
    digits.is_some_and(|digits| !digits.is_empty() && digits.bytes().all(|b| b.is_ascii_digit()))
}

type Entry = (Tensor, Option<usize>);

fn describe((Tensor { dtype, shape, .. }, axis): &Entry) -> String {
    let split = axis.map_or("not split".into(), |axis| format!("split along axis {axis}"));
    format!("{shape:?} of {dtype}, {split}")
}

/// The same entry with another length along its split axis.
fn resized(entry: &Entry, len: usize) -> Entry {
    let (mut tensor, axis) = entry.clone();
    if let Some(axis) = axis {
        tensor.shape[axis] = len;
    }
    (tensor, axis)
}

/// Rank 0's shard, and each split tensor as a whole.
struct Gathered {
    path: Arc<Path>,
    first: Contents,
    starts: BTreeMap<String, u64>,
    splits: BTreeMap<String, Split>,
}

impl Gathered {
    fn add(&mut self, listing: &mut Listing, rank: usize) -> Result<()> {
        let path: Arc<Path> = listing.take(&file_name(rank))?.0.into();
        let (contents, _, starts) = Contents::open(&path, rank)?;
        contents.check_against(&self.first).map_err(|problem| bad(&path, problem))?;
        if let Some(name) = self.starts.keys().find(|&name| !starts.contains_key(name)) {
            return Err(bad(&path, format!("it lacks {name:?}, which rank 0's has")));
        }
        for (name, entry @ (tensor, axis)) in &contents.tensors {
            let refuse = |problem: &str| Err(bad(&path, format!("its {name:?} {problem}")));
            let Some(first) = self.first.tensors.get(name) else {
                return refuse("is not in rank 0's");
            };
            if resized(entry, 0) != resized(first, 0) {
                return refuse(&format!(
                    "is {}, but rank 0's is {}",
                    describe(entry),
                    describe(first)
                ));
            }
            let bits = tensor.dtype.bitsize();
            let runs = [(&*path, starts[name]), (&*self.path, self.starts[name])];
            match *axis {
                Some(_) if bits % 8 != 0 => return refuse("has elements of less than a byte"),
                Some(axis) => (self.splits.entry(name.clone()))
                    .or_insert_with(|| Split::new(&tensor.shape, axis, bits / 8))
                    .push(path.clone(), starts[name], tensor.shape[axis]),
                None if rank == 0
                    || are_equal(runs, tensor.bytes()).map_err(unreadable(&path))? => {}
                None => return refuse("differs from rank 0's, though it is not split"),
            }
        }
        Ok(())
    }

    fn output(&self, rank: usize, ranks: usize) -> Output {
        let mut contents = Contents { rank, ranks, ..self.first.clone() };
        for (name, entry) in &mut contents.tensors {
            *entry = resized(
                entry,
                self.splits.get(name).map_or(0, |s| share(s.len(), rank, ranks).len()),
            );
        }
        let (header, tensors) = contents.encode();
        let data = tensors.iter().map(|tensor| match self.splits.get(&tensor.name) {
            Some(whole) => whole.part(share(whole.len(), rank, ranks)),
            None => Part::run(self.path.clone(), self.starts[&tensor.name], tensor.bytes()),
        });
        Output::new(file_name(rank), [Part::Bytes(header)].into_iter().chain(data).collect())
    }
}

pub(super) fn plan(listing: &mut Listing, ranks: usize) -> Result<Found> {
    let path: Arc<Path> = listing.source.join(file_name(0)).into();
    let (first, _, starts) = Contents::open(&path, 0)?;
    let old = first.ranks;
    let mut all = Gathered { path, first, starts, splits: BTreeMap::new() };
    (0..old).try_for_each(|rank| all.add(listing, rank))?;
    if let Some(name) = listing.names().into_iter().find(|name| is_shard(name)) {
        let problem = format!("it is an extra shard: rank 0's is one of {old}");
        return Err(bad(&listing.source.join(name), problem));
    }
    let lengths =
        all.splits.iter().map(|(name, whole)| (whole.len(), format!("slices of {name:?}")));
    check_ranks(&lengths.collect::<Vec<_>>(), ranks)?;

    let mut description = vec![format!("safetensors shards for {}", counted(old))];
    description.extend(all.first.tensors.iter().map(|(name, entry)| {
        let whole = resized(entry, all.splits.get(name).map_or(0, Split::len));
        format!("{}: {}", name.escape_debug(), describe(&whole))
    }));
    Ok(Found { description, outputs: (0..ranks).map(|rank| all.output(rank, ranks)).collect() })
}
