//! What `tierce.Elastic` needs of a context beyond its calls: joining without a store, and changes of members.

use crate::{context::Context, errors::Front, interrupt, join::from_env, queue::Queue};
use pyo3::prelude::*;
use std::sync::{Arc, Weak};
use tierce::{HeterParallelContext, Options, binding};

/// Starts an elastic job by the launcher's variables, or joins the one that `TIERCE_JOIN` names.
#[pyfunction]
pub fn join_elastic(py: Python, queue: &Queue) -> PyResult<Context> {
    let mut options = Options::default();
    options.elastic = Some(true);
    let context = from_env(py, options, Front::PyTorch)?;
    Ok(Context::around(context, Front::PyTorch, queue.0.clone(), Vec::new()))
}

/// This process's rank, and the address and site of each rank.
#[pyfunction]
pub fn describe_members(context: &Context) -> PyResult<(usize, Vec<(String, usize)>)> {
    let context = context.0.open()?;
    let addresses = context.endpoints().into_iter().map(|endpoint| endpoint.ip().to_string());
    Ok((context.rank(), addresses.zip(context.sites()).collect()))
}

#[pyfunction]
pub fn count_newcomers(py: Python, context: &Context) -> PyResult<usize> {
    binding::count_newcomers(&*context.0.open()?).map_err(|error| context.0.exception(py, &error))
}

#[pyfunction]
pub fn has_lost_member(context: &Context) -> PyResult<bool> {
    Ok(binding::has_lost_member(&*context.0.open()?))
}

/// Whether a call of this context has failed between ranks. A closed context has not.
#[pyfunction]
pub fn has_failed(context: &Context) -> bool {
    let context = context.0.slot().clone();
    context.is_some_and(|context| context.check("a commit").is_err())
}

/// A context of the same ranks, whose calls end in another queue.
#[pyfunction]
pub fn group_of_all(py: Python, context: &Context, queue: &Queue) -> PyResult<Context> {
    let group = context.0.detached(py, |all| all.group(&Vec::from_iter(0..all.world_size())))?;
    Ok(Context::around(group, Front::PyTorch, queue.0.clone(), Vec::new()))
}

#[pyfunction]
pub fn grow(py: Python, context: &Context) -> PyResult<Option<Context>> {
    let larger = context.0.detached(py, HeterParallelContext::grow)?;
    Ok(larger.map(|larger| context.derived(larger, Vec::new())))
}

#[pyfunction]
pub fn shrink(py: Python, context: &Context) -> PyResult<Context> {
    let survivors = context.0.detached(py, HeterParallelContext::shrink)?;
    Ok(context.derived(survivors, Vec::new()))
}

/// Has every long blocking call of this job give up once one of these members is lost, or no longer. A rank
/// that is making a group would otherwise wait for others that have gone to shrink.
#[pyfunction]
pub fn watch_members(context: &Context, is_watching: bool) -> PyResult<()> {
    let context = context.0.open()?;
    let watched = if is_watching { Arc::downgrade(&context) } else { Weak::new() };
    context.on_long_wait(move || match watched.upgrade() {
        Some(members) if binding::has_lost_member(&members) => {
            Err("a rank of the job was lost".into())
        }
        _ => interrupt::hook(),
    });
    Ok(())
}

#[pyfunction]
pub fn applies_step(step: u64, roll: Vec<(u64, bool)>) -> bool {
    binding::applies_step(step, &roll)
}
