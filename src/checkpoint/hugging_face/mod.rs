//! A model as `save_pretrained` writes it: `model.safetensors`, or several files and their index.

mod index;
mod names;
mod read;
mod write;

pub(super) use names::{is_numbered, is_weights};
pub(super) use read::{choose, read};
pub(super) use write::outputs;
