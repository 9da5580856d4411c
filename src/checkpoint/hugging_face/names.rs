//! The names of the files in a model's folder.

use crate::checkpoint::listing::Listing;
use wildmatch::WildMatch;

pub(super) const DEFAULT_STEM: &str = "model";
pub(super) const CONFIG: &str = "config.json";

/// The names under which the Hub's repositories keep the same weights again, for other frameworks.
const OTHER_WEIGHTS: [&str; 18] = [
    "*pytorch_model*.bin",
    "*pytorch_model*.bin.index*.json",
    "tf_model*.h5",
    "tf_model.h5.index.json",
    "*flax_model*.msgpack",
    "flax_model.msgpack.index.json",
    "rust_model.ot",
    "model_state.pdparams",
    "consolidated*.safetensors",
    "consolidated*.pth",
    "*.onnx",
    "*.onnx?data",
    "*.tflite",
    "*.gguf",
    "onnx",
    "openvino",
    "coreml",
    "original",
];
/// Git and `hf download` keep copies or checksums of the old files in these.
const RECORDS: [&str; 2] = [".git", ".cache"];

pub(super) fn single_name(stem: &str) -> String {
    format!("{stem}.safetensors")
}

/// A variant, such as the `fp16` of `model.fp16`, comes after the other words of a name.
fn split_variant(stem: &str) -> (&str, &str) {
    match stem.split_once('.') {
        Some((base, _)) if base.ends_with(DEFAULT_STEM) => stem.split_at(base.len()),
        _ => (stem, ""),
    }
}

pub(super) fn index_name(stem: &str) -> String {
    let (base, variant) = split_variant(stem);
    format!("{base}.safetensors.index{variant}.json")
}

/// The name of file `number` of `count`, which start at 1.
pub(super) fn numbered_name(stem: &str, number: usize, count: usize) -> String {
    format!("{stem}-{number:05}-of-{count:05}.safetensors")
}

pub(in crate::checkpoint) fn is_numbered(name: &str) -> bool {
    WildMatch::new("*-?????-of-?????*.safetensors").matches(name)
}

/// Returns the stem, if this is the name of an index.
pub(super) fn index_stem(name: &str) -> Option<String> {
    let (base, variant) = name.strip_suffix(".json")?.split_once(".safetensors.index")?;
    Some(format!("{base}{variant}"))
}

/// Whether this is the name of a safetensors file, or of an index of some.
pub(in crate::checkpoint) fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") || index_stem(name).is_some()
}

/// Copies of the old weights would double the target's size, and a loader might prefer them to the
/// new ones.
pub(in crate::checkpoint) fn leave_out_other_weights(listing: &mut Listing, stem: &str) {
    let patterns = OTHER_WEIGHTS.map(WildMatch::new);
    let base = split_variant(stem).0;
    let is_variant = |name: &str| {
        let is_ending =
            |rest: &str| rest.starts_with('.') || (rest.starts_with('-') && is_numbered(name));
        is_weights(name) && name.strip_prefix(base).is_some_and(is_ending)
    };
    let at_top =
        listing.entries().filter_map(|path| path.to_str()).filter(|name| !name.contains('/'));
    for name in at_top.map(String::from).collect::<Vec<_>>() {
        if RECORDS.contains(&name.as_str()) {
            listing.leave_out(name.as_ref(), "it is a record of the old files");
        } else if is_variant(&name) || patterns.iter().any(|pattern| pattern.matches(&name)) {
            listing.leave_out(name.as_ref(), "it holds the weights in another form");
        }
    }
}
