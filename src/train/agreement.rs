//! Has all ranks check that they were given the same settings.

use crate::{Error, ErrorKind, HeterParallelContext, ReduceOp, Result};

fn broadcast_text(ctx: &HeterParallelContext, text: &str, root: usize) -> Result<String> {
    let mut len = [text.len() as u64];
    ctx.broadcast(&mut len, root)?;
    let mut bytes = text.as_bytes().to_vec();
    bytes.resize(len[0] as usize, 0);
    ctx.broadcast(&mut bytes, root)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Each entry is one line. If some rank's differ from rank 0's, every rank hears the first that does.
pub(super) fn agree(ctx: &HeterParallelContext, what: &str, entries: &[String]) -> Result<()> {
    let own = entries.join("\n");
    let first = broadcast_text(ctx, &own, 0)?;
    let mut dissenter = [if own == first { u64::MAX } else { ctx.rank() as u64 }];
    ctx.all_reduce(&mut dissenter, ReduceOp::Min)?;
    let [rank] = dissenter;
    if rank == u64::MAX {
        return Ok(());
    }
    let other = broadcast_text(ctx, &own, rank as usize)?;
    let same = first.lines().zip(other.lines()).take_while(|(a, b)| a == b).count();
    let [ours, theirs] = [&first, &other].map(|text| text.lines().nth(same).unwrap_or("no more"));
    let message =
        format!("the ranks' {what} differ: rank 0 has {ours} where rank {rank} has {theirs}");
    Err(Error::new(ErrorKind::Mismatch, vec![rank as usize], message))
}

/// Has `root` alone run `check`, and gives its result there. Every rank hears of a problem.
pub(super) fn share<T>(
    ctx: &HeterParallelContext,
    root: usize,
    check: impl FnOnce() -> Result<T, String>,
) -> Result<Option<T>> {
    let checked = (ctx.rank() == root).then(check).transpose();
    match broadcast_text(ctx, checked.as_ref().err().map_or("", String::as_str), root)? {
        problem if problem.is_empty() => checked.map_err(Error::invalid),
        problem => Err(Error::invalid(problem)),
    }
}
