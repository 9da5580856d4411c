//! What every stored format needs: safetensors headers, and files that appear whole.
#![forbid(unsafe_code)]

mod tensors;
mod whole;

pub(crate) use safetensors::Dtype;
pub(crate) use tensors::{Format, MAX_HEADER, Tensor, TensorFile, header, plain_header};
pub(crate) use whole::{folder_of, partial_path, replace, replace_folder};
