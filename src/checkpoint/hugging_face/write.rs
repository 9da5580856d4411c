//! The files that hold a model's whole tensors for `from_pretrained`.

use super::{
    index::Index,
    names::{DEFAULT_STEM, index_name, leave_out_other_weights, numbered_name, single_name},
};
use crate::{
    Result,
    checkpoint::{
        listing::Listing,
        model::{Model, Stored, check_header},
        output::{Output, Part},
        shard_header::{Origin, align},
    },
    files::{Tensor, plain_header},
};
use std::{collections::BTreeMap, sync::Arc};

const DEFAULT_FILE_SIZE: u64 = 5 << 30;

/// Deals the tensors to files in the order of their names. There is at least one file.
fn deal(model: &Model, max_file_size: u64) -> Vec<Vec<Tensor>> {
    let mut files = Vec::new();
    let mut file = Vec::new();
    let mut size = 0;
    for Stored { tensor, .. } in model.tensors.values() {
        if !file.is_empty() && size + tensor.bytes() > max_file_size {
            files.push(std::mem::take(&mut file));
            size = 0;
        }
        size += tensor.bytes();
        file.push(tensor.clone());
    }
    files.push(file);
    files
}

fn output(model: Arc<Model>, name: String, mut tensors: Vec<Tensor>) -> Result<Output> {
    align(&mut tensors);
    check_header(&plain_header(&model.metadata, &tensors))?;
    Ok(Output::lazy(name, move || {
        let header = Part::Bytes(plain_header(&model.metadata, &tensors));
        let data = tensors.iter().map(|tensor| model.tensors[&tensor.name].joined());
        [header].into_iter().chain(data).collect()
    }))
}

pub(in crate::checkpoint) fn outputs(
    mut model: Model,
    listing: &mut Listing,
    max_file_size: Option<u64>,
) -> Result<Vec<Output>> {
    let usual = Origin { stem: DEFAULT_STEM.into(), index: None };
    let Origin { stem, index } = model.origin.take().unwrap_or(usual);
    leave_out_other_weights(listing, &stem);
    // Some versions of transformers refuse metadata that lacks this key.
    model.metadata.entry("format".into()).or_insert("pt".into());
    let mut files = deal(&model, max_file_size.unwrap_or(DEFAULT_FILE_SIZE));
    let model = Arc::new(model);
    let count = files.len();
    // A model that had an index keeps one, and with it whatever else the index said.
    if count == 1 && index.is_none() {
        return Ok(vec![output(model, single_name(&stem), files.remove(0))?]);
    }
    let mut index = Index { weight_map: BTreeMap::new(), rest: index.unwrap_or_default() };
    let mut outputs = Vec::new();
    for (number, tensors) in (1..).zip(files) {
        let name = numbered_name(&stem, number, count);
        index.weight_map.extend(tensors.iter().map(|tensor| (tensor.name.clone(), name.clone())));
        outputs.push(output(model.clone(), name, tensors)?);
    }
    let total_size = model.tensors.values().map(|stored| stored.tensor.bytes()).sum();
    outputs.push(Output::new(index_name(&stem), vec![Part::Bytes(index.encode(total_size))]));
    Ok(outputs)
}
