//! Tells which format a source has, and chooses the target's.

use super::{
    errors::bad,
    hugging_face,
    listing::{Found, Listing},
    model::Model,
    options::{CheckpointFormat, ReshardOptions},
    paddle, patterns, shard_folder, shard_header,
    split::counted,
};
use crate::{Error, Result, files::folder_of};
use std::path::Path;

/// What the user asked for, with the paths as they were given.
pub(super) struct Request<'a> {
    pub source: &'a Path,
    pub target: &'a Path,
    pub ranks: usize,
    pub options: &'a ReshardOptions,
}

enum Source {
    Paddle,
    Shards,
    /// With the name of its file, or of its index.
    HuggingFace(String),
}

fn is_pickle(name: &str) -> bool {
    let name = name.to_lowercase();
    let is_shard = name.starts_with("dist@") && name.contains(".pdparam");
    name == "meta.pickle" || name.ends_with(".pdparam") || is_shard
}

fn refuse_pickle(path: &Path) -> Error {
    bad(path, "it is of a pickled checkpoint: expected meta.json and Paddle's tensor files")
}

/// The error for a source that is of no known format, with what it seems to be.
fn refuse_unknown(listing: &Listing) -> Error {
    let names = listing.single.clone().map_or_else(|| listing.names(), |name| vec![name]);
    let is_pytorchs = |name: &&String| {
        name.contains("pytorch_model") || name.ends_with(".pt") || name.ends_with(".pth")
    };
    let is_weights = |path: &Path| hugging_face::is_weights(&path.to_string_lossy());
    if let Some(name) = names.iter().find(|name| name.ends_with(".pdparams")) {
        refuse_pickle(&listing.source.join(name))
    } else if let Some(name) = names.iter().find(is_pytorchs) {
        bad(
            &listing.source.join(name),
            "it is of a pickled checkpoint: expected safetensors, as `save_pretrained` writes them",
        )
    } else if let Some(name) = &listing.single {
        bad(
            &listing.source.join(name),
            "it is no folder: expected the folder of a checkpoint, or a .safetensors file",
        )
    } else if let Some(path) =
        listing.paths().find(|path| is_weights(path) && folder_of(path) != Path::new("."))
    {
        let inner = listing.source.join(folder_of(path));
        bad(
            &listing.source,
            format!(
                "its weights are in a folder inside it: give one such as {inner:?} as the source"
            ),
        )
    } else {
        bad(
            &listing.source,
            "its shards are missing: expected model.safetensors, model.safetensors.index.json, \
             rank-00000.safetensors or dist@softmax@rank@00000.w_0",
        )
    }
}

fn recognise(listing: &Listing) -> Result<Source> {
    let mut names = listing.names();
    names.extend(listing.single.clone());
    let first = |is_one: fn(&str) -> bool| names.iter().find(|name| is_one(name));
    if let Some(name) = first(is_pickle) {
        return Err(refuse_pickle(&listing.source.join(name)));
    }
    match (first(paddle::is_shard), first(shard_header::is_shard)) {
        (Some(one), Some(other)) => Err(bad(
            &listing.source,
            format!("it holds shards of two kinds, {one:?} and {other:?}"),
        )),
        (Some(name), None) | (None, Some(name)) if listing.single.is_some() => {
            Err(bad(&listing.source.join(name), "it is one shard: expected the folder of them all"))
        }
        (Some(_), None) => Ok(Source::Paddle),
        (None, Some(_)) => Ok(Source::Shards),
        (None, None) => {
            let name = hugging_face::choose(listing)?.ok_or_else(|| refuse_unknown(listing))?;
            Ok(Source::HuggingFace(name))
        }
    }
}

/// Plans the files that hold `model` in `format`. `source` says where it came from.
fn rewrite(
    model: Model,
    source: String,
    format: CheckpointFormat,
    listing: &mut Listing,
    &Request { ranks, options, .. }: &Request,
) -> Result<Found> {
    let description = [source].into_iter().chain(model.description()).collect();
    let outputs = match format {
        CheckpointFormat::Shards if options.max_file_size.is_some() => {
            return Err(Error::invalid(
                "--max-file-size is for --format hugging-face, but the target gets a shard for each rank",
            ));
        }
        CheckpointFormat::Shards => shard_folder::outputs(model, ranks)?,
        CheckpointFormat::HuggingFace => {
            hugging_face::outputs(model, listing, options.max_file_size)?
        }
    };
    Ok(Found { description, outputs })
}

/// Plans the target's weights, and takes the source's out of the listing.
pub(super) fn plan(listing: &mut Listing, request: &Request) -> Result<Found> {
    let &Request { source, target, ranks, options } = request;
    let ReshardOptions { splits, format, max_file_size } = options;
    let joins = *format == Some(CheckpointFormat::HuggingFace);
    if joins && (ranks > 1 || !splits.is_empty()) {
        return Err(Error::invalid(
            "--format hugging-face writes whole tensors: expected --ranks 1, and no --split",
        ));
    }
    match recognise(listing)? {
        Source::Paddle if !splits.is_empty() || format.is_some() || max_file_size.is_some() => {
            Err(bad(
                source,
                "it holds Paddle's files: --split, --format and --max-file-size are for safetensors",
            ))
        }
        Source::Paddle => paddle::plan(listing, ranks),
        Source::Shards if !splits.is_empty() => Err(bad(
            source,
            "its shards already say how they are split: leave out --split, \
             or first join them with --ranks 1 --format hugging-face",
        )),
        Source::Shards => {
            let (model, old) = shard_folder::read(listing)?;
            let format = format.unwrap_or(match model.origin {
                Some(_) if ranks == 1 => CheckpointFormat::HuggingFace,
                _ => CheckpointFormat::Shards,
            });
            rewrite(
                model,
                format!("safetensors shards for {}", counted(old)),
                format,
                listing,
                request,
            )
        }
        Source::HuggingFace(name) => {
            let mut model = hugging_face::read(listing, &name)?;
            if splits.is_empty() && !joins {
                return Err(patterns::missing(&model, source, target, ranks));
            }
            patterns::apply(&mut model, splits)?;
            let format = format.unwrap_or(CheckpointFormat::Shards);
            rewrite(model, format!("a Hugging Face model, in {name:?}"), format, listing, request)
        }
    }
}
