//! What trainers need around the collectives. It uses only the crate's public API.
#![forbid(unsafe_code)]

mod buckets;
mod roster;

pub use buckets::GradientBuckets;
