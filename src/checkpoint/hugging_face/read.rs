//! Finds a model's weights in its folder, and reads their headers.

use super::{
    index::{self, Index},
    names::{
        CONFIG, DEFAULT_STEM, index_name, index_stem, is_numbered, is_weights,
        leave_out_other_weights, single_name,
    },
};
use crate::{
    Result,
    checkpoint::{
        errors::bad,
        listing::Listing,
        model::{Model, Place, Stored},
        shard_header::{OURS, Origin},
        text::read_text,
    },
    files::TensorFile,
};
use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

/// Returns the name of the file or the index to read, or `None` if the source has no safetensors.
pub(in crate::checkpoint) fn choose(listing: &Listing) -> Result<Option<String>> {
    let mut names = listing.names();
    names.extend(listing.links.iter().filter_map(|(link, _)| link.to_str()).map(String::from));
    // macOS puts a hidden `._NAME` beside each file on some disks.
    names.retain(|name| !name.starts_with('.') && !name.contains('/'));
    names.extend(listing.single.clone());
    names.retain(|name| is_weights(name));
    // `from_pretrained` looks for them in this order.
    for usual in [single_name(DEFAULT_STEM), index_name(DEFAULT_STEM)] {
        if names.contains(&usual) {
            return Ok(Some(usual));
        }
    }
    let (numbered, others): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| is_numbered(name));
    match (&others[..], numbered.first()) {
        ([], None) => Ok(None),
        ([only], _) if numbered.is_empty() || index_stem(only).is_some() => Ok(Some(only.clone())),
        ([] | [_], Some(name)) => Err(bad(
            &listing.source.join(name),
            "it is only a part of a model: expected the model's folder, with model.safetensors.index.json",
        )),
        _ => Err(bad(
            &listing.source,
            format!(
                "it holds several models, such as {:?} and {:?}: give one as the source",
                others[0], others[1]
            ),
        )),
    }
}

/// Adds a file's tensors and its metadata to the model. Returns the names of those tensors.
fn add_file(model: &mut Model, path: &Path) -> Result<Vec<String>> {
    let file = TensorFile::open_plain(path).map_err(|problem| bad(path, problem))?.1;
    for (key, value) in file.metadata {
        if key.starts_with(OURS) {
            return Err(bad(
                path,
                format!(
                    "its metadata has {key:?}, which a Hugging Face model cannot have: \
                     a shard must have a name like rank-00000.safetensors"
                ),
            ));
        }
        let earlier = model.metadata.entry(key.clone()).or_insert_with(|| value.clone());
        if *earlier != value {
            return Err(bad(
                path,
                format!("its {key:?} is {value:?}, but an earlier file's is {earlier:?}"),
            ));
        }
    }
    let path: Arc<Path> = path.into();
    let mut names = Vec::new();
    for (tensor, start) in file.tensors {
        names.push(tensor.name.clone());
        let place = Place::Whole(path.clone(), start);
        model.tensors.insert(tensor.name.clone(), Stored { tensor, place });
    }
    Ok(names)
}

/// Adds the files that the index at `path` names, and checks that they hold just what it says.
fn add_indexed(model: &mut Model, listing: &mut Listing, path: &Path, index: &Index) -> Result<()> {
    for file in index.weight_map.values().collect::<BTreeSet<_>>() {
        let taken = listing.take(file);
        let whole_path = taken.map_err(|cause| bad(path, format!("it names {cause}")))?.0;
        for name in add_file(model, &whole_path)? {
            let problem = match index.weight_map.get(&name) {
                Some(listed) if listed == file => continue,
                Some(listed) => format!("it puts {name:?} in {listed:?}, but {file:?} holds it"),
                None => format!("it lacks {name:?}, which {file:?} holds"),
            };
            return Err(bad(path, problem));
        }
    }
    match index.weight_map.iter().find(|(name, _)| !model.tensors.contains_key(*name)) {
        Some((name, file)) => {
            Err(bad(path, format!("it puts {name:?} in {file:?}, which lacks it")))
        }
        None => Ok(()),
    }
}

/// Reads the model whose file or index is `name`.
pub(in crate::checkpoint) fn read(listing: &mut Listing, name: &str) -> Result<Model> {
    let mut model = Model { metadata: BTreeMap::new(), origin: None, tensors: BTreeMap::new() };
    let (path, len) = listing.take(name)?;
    let origin = if let Some(stem) = index_stem(name) {
        let text = read_text(&path, len, index::MAX_BYTES)?;
        let index = Index::parse(&text).map_err(|problem| bad(&path, problem))?;
        add_indexed(&mut model, listing, &path, &index)?;
        Origin { stem, index: Some(index.rest) }
    } else {
        add_file(&mut model, &path)?;
        Origin { stem: name.strip_suffix(".safetensors").unwrap_or(name).into(), index: None }
    };
    if model.tensors.is_empty() {
        return Err(bad(&path, "it holds no tensor"));
    }
    listing.include(CONFIG);
    leave_out_other_weights(listing, &origin.stem);
    Ok(Model { origin: Some(origin), ..model })
}
