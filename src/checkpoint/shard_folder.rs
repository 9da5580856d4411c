//! Reads and writes a folder of safetensors shards, as `Shard` saves them.

use super::{
    errors::{bad, unreadable},
    listing::Listing,
    model::{Model, Place, Stored, check_header, describe},
    output::{Output, Part, are_equal},
    shard_header::{Contents, file_name, is_shard},
    split::{Split, check_ranks, share},
};
use crate::{Error, Result, files::Tensor};
use std::{collections::BTreeMap, path::Path, sync::Arc};

/// The same tensor with another length along its split axis.
fn resized(tensor: &Tensor, axis: Option<usize>, len: usize) -> Tensor {
    let mut tensor = tensor.clone();
    if let Some(axis) = axis {
        tensor.shape[axis] = len;
    }
    tensor
}

/// Checks a rank's shard against rank 0's, and adds its part of each split tensor.
fn gather(
    path: Arc<Path>,
    rank: usize,
    first: &Contents,
    tensors: &mut BTreeMap<String, Stored>,
) -> Result<()> {
    let (contents, _, starts) = Contents::open(&path, rank)?;
    contents.check_against(first).map_err(|problem| bad(&path, problem))?;
    if let Some(name) = first.tensors.keys().find(|&name| !starts.contains_key(name)) {
        return Err(bad(&path, format!("it lacks {name:?}, which rank 0's has")));
    }
    for (name, (tensor, axis)) in contents.tensors {
        let refuse = |problem: &str| Err(bad(&path, format!("its {name:?} {problem}")));
        let Some((expected, expected_axis)) = first.tensors.get(&name) else {
            return refuse("is not in rank 0's");
        };
        if axis != *expected_axis || resized(&tensor, axis, 0) != resized(expected, axis, 0) {
            let own = describe(&tensor, axis);
            let expected = describe(expected, *expected_axis);
            return refuse(&format!("is {own}, but rank 0's is {expected}"));
        }
        let start = starts[&name];
        let whole = tensors.entry(name.clone()).or_insert_with(|| {
            let place = match axis {
                Some(axis) => {
                    Place::Split(axis, Split::new(&tensor.shape, axis, tensor.dtype.bitsize()))
                }
                None => Place::Whole(path.clone(), start),
            };
            Stored { tensor: tensor.clone(), place }
        });
        match &mut whole.place {
            Place::Split(axis, split) => {
                if !split.fills_bytes(tensor.shape[*axis]) {
                    return refuse("is split in the middle of a byte");
                }
                split.push(path.clone(), start, tensor.shape[*axis]);
                whole.tensor.shape[*axis] = split.len();
            }
            Place::Whole(first_path, first_start) => {
                let runs = [(&*path, start), (&**first_path, *first_start)];
                if rank > 0 && !are_equal(runs, tensor.bytes()).map_err(unreadable(&path))? {
                    return refuse("differs from rank 0's, though it is not split");
                }
            }
        }
    }
    Ok(())
}

/// Also returns the number of shards.
pub(super) fn read(listing: &mut Listing) -> Result<(Model, usize)> {
    let first_path = listing.take(&file_name(0))?.0;
    let first = Contents::open(&first_path, 0)?.0;
    first.check_keys().map_err(|problem| bad(&first_path, problem))?;
    let mut tensors = BTreeMap::new();
    gather(first_path.into(), 0, &first, &mut tensors)?;
    for rank in 1..first.ranks {
        gather(listing.take(&file_name(rank))?.0.into(), rank, &first, &mut tensors)?;
    }
    if let Some(name) = listing.names().into_iter().find(|name| is_shard(name)) {
        let problem = format!("it is an extra shard: rank 0's is one of {}", first.ranks);
        return Err(bad(&listing.source.join(name), problem));
    }
    Ok((Model { metadata: first.metadata, origin: first.origin, tensors }, first.ranks))
}

/// Checks that every rank gets some of each split tensor, in whole bytes.
fn check_shares(model: &Model, ranks: usize) -> Result<()> {
    let splits = model.tensors.iter().filter_map(|(name, stored)| match &stored.place {
        // An axis of length 0 has nothing to share, whatever the number of ranks.
        Place::Split(_, split) if split.len() > 0 => Some((name, split)),
        _ => None,
    });
    let lengths = splits.clone().map(|(name, split)| (split.len(), format!("slices of {name:?}")));
    check_ranks(&lengths.collect::<Vec<_>>(), ranks)?;
    for (name, split) in splits {
        let each = share(split.len(), 0, ranks).len();
        if !split.fills_bytes(each) || !split.fills_bytes(split.len()) {
            return Err(Error::invalid(format!(
                "{} slices of {name:?}, {each} to a rank, would be split in the middle of a byte",
                split.len()
            )));
        }
    }
    Ok(())
}

/// The header of a rank's shard, and its tensors in the order of their data.
fn encode(model: &Model, rank: usize, ranks: usize) -> (Vec<u8>, Vec<Tensor>) {
    let tensors = model.tensors.iter().map(|(name, stored @ Stored { tensor, .. })| {
        let axis = stored.axis();
        let len = axis.map_or(0, |axis| share(tensor.shape[axis], rank, ranks).len());
        (name.clone(), (resized(tensor, axis, len), axis))
    });
    let metadata = model.metadata.clone();
    let origin = model.origin.clone();
    Contents { rank, ranks, metadata, origin, tensors: tensors.collect() }.encode()
}

fn parts(model: &Model, rank: usize, ranks: usize) -> Vec<Part> {
    let (header, tensors) = encode(model, rank, ranks);
    let data = tensors.iter().map(|tensor| {
        let stored = &model.tensors[&tensor.name];
        match &stored.place {
            Place::Split(_, split) => split.part(share(split.len(), rank, ranks)),
            Place::Whole(..) => stored.joined(),
        }
    });
    [Part::Bytes(header)].into_iter().chain(data).collect()
}

pub(super) fn outputs(model: Model, ranks: usize) -> Result<Vec<Output>> {
    check_shares(&model, ranks)?;
    check_header(&encode(&model, 0, ranks).0)?;
    let model = Arc::new(model);
    let output = |rank| {
        let model = model.clone();
        Output::lazy(file_name(rank), move || parts(&model, rank, ranks))
    };
    Ok((0..ranks).map(output).collect())
}
