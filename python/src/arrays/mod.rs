//! The native part of `tierce.Context`, whose calls take anything with the buffer protocol or DLPack.

mod array;
mod buffer;
mod dlpack;
mod layout;
mod op;
mod shortcuts;

pub use op::Op;
pub use shortcuts::Shortcuts;

use crate::{context::Context, errors::Front, join::from_env, request::name_of};
use pyo3::prelude::*;
use std::{sync::Arc, time::Duration};
use tierce::{Options, binding};

#[pyfunction]
pub fn join_from_env(py: Python) -> PyResult<Context> {
    let context = from_env(py, Options::default(), Front::Arrays)?;
    Ok(Context::around(context, Front::Arrays, Arc::default(), Vec::new()))
}

/// Returns the rank, the number of ranks, the local rank, the number of nodes, and the parent's ranks.
#[pyfunction]
pub fn describe(context: &Context) -> PyResult<(usize, usize, usize, usize, Vec<usize>)> {
    let ctx = context.0.open()?;
    Ok((
        ctx.rank(),
        ctx.world_size(),
        ctx.local_rank(),
        ctx.node_count(),
        ctx.parent_ranks().to_vec(),
    ))
}

/// Returns a message's sender, tag, length and type.
#[pyfunction]
pub fn probe(
    py: Python,
    context: &Context,
    sender: Option<usize>,
    tag: Option<u64>,
    limit: Duration,
) -> PyResult<Option<(usize, u64, usize, &'static str)>> {
    let found = context.0.detached(py, |context| context.probe(sender, tag, limit))?;
    Ok(found.map(|found| (found.from, found.tag, found.len, name_of(binding::type_of(&found)))))
}
