//! `libtierce.so`. cbindgen makes `include/tierce.h` from this crate, with its doc comments.
//!
//! Every function's safety rests on the rules at the top of that header, which `cbindgen.toml` holds.
#![allow(clippy::missing_safety_doc, clippy::too_many_arguments, non_camel_case_types)]

mod arguments;
mod batch;
mod call;
mod collectives;
mod context;
mod messages;
mod status;
mod types;
