//! The servers' state as one safetensors file. All blocks pass through the first server, one at a
//! time, so the file does not depend on the number of servers, and they need not share a disk.

use super::{
    plan::STATE_PREFIX,
    protocol::{Channel, Cluster},
    store::Store,
};
use crate::{
    Result,
    files::{Dtype, Format, Tensor, TensorFile, header, replace},
    limits::check_file_size,
    train::agreement::share,
};
use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::Path,
};

const FORMAT: Format = Format("parameter servers", 1);

/// Each tensor of the file, with its parameter and its layer in the store.
fn tensors(cluster: &Cluster, store: &Store) -> Vec<(Tensor, usize, usize)> {
    let states = store.optimizer.names().1.iter().map(|state| format!("{STATE_PREFIX}{state}/"));
    let prefixes = [String::new()].into_iter().chain(states).enumerate();
    let each = prefixes.flat_map(|(layer, prefix)| {
        cluster.plan.cuts.iter().enumerate().map(move |(parameter, cut)| {
            let name = format!("{prefix}{}", cut.name);
            let shape = cut.shape.clone();
            (Tensor { name, dtype: Dtype::F32, shape }, parameter, layer)
        })
    });
    each.collect()
}

/// Every server calls this. The inner error is the file's, after which the job can go on.
pub(super) fn save(
    cluster: &Cluster,
    store: &Store,
    path: &Path,
    step: u64,
) -> Result<Result<(), String>> {
    let Cluster { ctx, plan, .. } = cluster;
    let tag = Channel::Blocks.tag();
    let tensors = tensors(cluster, store);
    let first = cluster.rank_of(0);
    let mut blocks = tensors.iter().flat_map(|&(_, parameter, layer)| {
        plan.cuts[parameter].blocks.clone().map(move |block| (block, layer))
    });
    if ctx.rank() != first {
        let own =
            blocks.filter(|&(block, _)| Some(plan.blocks[block].server) == cluster.own_server());
        return own
            .into_iter()
            .try_for_each(|(block, layer)| ctx.send_tagged(store.layer(block, layer), first, tag))
            .map(Ok);
    }

    let mut buffer = Vec::new();
    let mut fetch = |(number, layer): (usize, usize), out: &mut dyn Write| {
        let block = &plan.blocks[number];
        let mut values = store.layer(number, layer);
        if block.server != 0 {
            buffer.resize(block.elements.len(), 0f32);
            ctx.recv_tagged(&mut buffer, cluster.rank_of(block.server), tag)?;
            values = &buffer;
        }
        Ok(out.write_all(bytemuck::cast_slice(values)))
    };
    let updates = plan.cuts.iter().zip(&store.steps);
    let mut metadata: BTreeMap<_, _> =
        updates.map(|(cut, count)| (format!("updates/{}", cut.name), count.to_string())).collect();
    metadata.insert("optimizer".into(), store.optimizer.names().0.into());
    metadata.insert("step".into(), step.to_string());
    let written = replace(path, |mut file| {
        let listed: Vec<_> = tensors.iter().map(|(tensor, ..)| tensor.clone()).collect();
        let header = header(FORMAT, &metadata, &listed);
        let values = blocks.clone().map(|(number, _)| plan.blocks[number].elements.len());
        check_file_size((header.len() + size_of::<f32>() * values.sum::<usize>()) as u64)?;
        file.write_all(&header)?;
        let write = |block| fetch(block, &mut file).map_err(io::Error::other::<crate::Error>)?;
        blocks.by_ref().try_for_each(write)
    });
    // The other servers send theirs whatever happens.
    blocks.try_for_each(|block| fetch(block, &mut io::sink()).map(drop))?;
    Ok(written.map_err(|cause| format!("rank {first} cannot save {path:?}: {cause}")))
}

/// A file that fits the setup.
struct Opened {
    file: File,
    /// Where each of `tensors` starts.
    starts: Vec<u64>,
    /// Each parameter's updates, and then the step.
    counts: Vec<u64>,
}

fn open(cluster: &Cluster, store: &Store, path: &Path) -> Result<Opened, String> {
    let (file, TensorFile { metadata, tensors: found }) = TensorFile::open(path, FORMAT)?;
    let entry = |key: &str| metadata.get(key).ok_or_else(|| format!("its metadata lacks {key:?}"));
    let saved_by = entry("optimizer")?;
    let optimizer = store.optimizer.names().0;
    if saved_by != optimizer {
        return Err(format!("its optimizer is {saved_by:?}: expected {optimizer:?}"));
    }
    let mut found: HashMap<_, _> = found.iter().map(|placed| (&placed.0.name, placed)).collect();
    let start = |(expected @ Tensor { name, .. }, ..): &(Tensor, _, _)| match found.remove(name) {
        Some((tensor, start)) if tensor == expected => Ok(*start),
        Some((Tensor { dtype, shape, .. }, _)) => Err(format!(
            "its {name:?} is {shape:?} of {dtype}: expected {:?} of F32",
            expected.shape
        )),
        None => Err(format!("it lacks {name:?}")),
    };
    let starts = tensors(cluster, store).iter().map(start).collect::<Result<_, _>>()?;
    if let Some(name) = found.keys().min() {
        return Err(format!("it has {name:?}, which is not registered"));
    }
    let keys = cluster.plan.cuts.iter().map(|cut| format!("updates/{}", cut.name));
    let count = |key: String| entry(&key)?.parse().map_err(|_| format!("its {key:?} is no count"));
    let counts = keys.chain(["step".into()]).map(count).collect::<Result<_, _>>()?;
    Ok(Opened { file, starts, counts })
}

/// Every rank calls this. Gives the step that was saved.
pub(super) fn load(cluster: &Cluster, store: &mut Store, path: &Path) -> Result<u64> {
    let Cluster { ctx, plan, .. } = cluster;
    let first = cluster.rank_of(0);
    let failure = |problem| format!("rank {first} cannot resume from {path:?}: {problem}");
    let opened = share(ctx, first, || open(cluster, store, path).map_err(failure))?;
    let mut counts = opened.as_ref().map_or(vec![0; plan.cuts.len() + 1], |o| o.counts.clone());
    ctx.broadcast(&mut counts, first)?;
    let step = counts.pop().unwrap_or_default();
    store.steps = counts;

    let mut buffer = Vec::<f32>::new();
    let tag = Channel::Blocks.tag();
    for (place, (_, parameter, layer)) in tensors(cluster, store).into_iter().enumerate() {
        for number in plan.cuts[parameter].blocks.clone() {
            let block = &plan.blocks[number];
            let holder = cluster.rank_of(block.server);
            if let Some(Opened { file, starts, .. }) = &opened {
                buffer.resize(block.elements.len(), 0.0);
                let start = starts[place] + (block.elements.start * size_of::<f32>()) as u64;
                file.read_exact_at(bytemuck::cast_slice_mut(&mut buffer), start)
                    .map_err(|cause| cluster.fail(&failure(cause.to_string())))?;
                if holder == first {
                    store.layer_mut(number, layer).copy_from_slice(&buffer)
                } else {
                    ctx.send_tagged(&buffer, holder, tag)?
                }
            } else if holder == ctx.rank() {
                ctx.recv_tagged(store.layer_mut(number, layer), first, tag)?;
            }
        }
    }
    Ok(step)
}
