//! A push as a server receives it, and the update that one or several of them make.

use super::{
    batch::{RowSums, add, divide},
    protocol::{Channel, Cluster, Part},
    store::Store,
};
use crate::{Pending, Result, Synchrony};
use std::collections::{BTreeSet, VecDeque};

/// How much of a sync step a server receives ahead of applying it, over all trainers.
const WINDOW_BYTES: usize = 32 << 20;

type Arriving = Pending<Vec<f32>, (Vec<f32>, usize)>;

pub(super) struct Upload {
    trainer: usize,
    pub rate: f32,
    pub in_round: bool,
    parts: VecDeque<Part>,
    /// The lengths of the messages that have not been asked for yet.
    lengths: VecDeque<usize>,
    arriving: VecDeque<Arriving>,
    /// How many more elements may be asked for.
    room: isize,
}

impl Upload {
    /// A push that is applied alone comes in whole first, so that it holds up nobody. In a sync
    /// step every trainer waits anyway, so those are received as they are applied.
    pub fn new(
        cluster: &Cluster,
        (server, trainer): (usize, usize),
        (rate, in_round): (f32, bool),
        parts: Vec<Part>,
    ) -> Self {
        let plan = &cluster.plan;
        let mut lengths = VecDeque::new();
        for &Part { parameter, ref rows } in &parts {
            let whole = plan.held(parameter, server).map(|block| plan.blocks[block].elements.len());
            match rows.as_deref() {
                None => lengths.extend(whole),
                Some([]) => {}
                Some(rows) => lengths.push_back(rows.len() * plan.cuts[parameter].width),
            }
        }
        let room = match cluster.synchrony {
            Synchrony::Sync => (WINDOW_BYTES / size_of::<f32>() / cluster.trainers) as isize,
            _ => isize::MAX,
        };
        let parts = parts.into();
        let arriving = VecDeque::new();
        let mut upload = Self { trainer, rate, in_round, parts, lengths, arriving, room };
        upload.ask(cluster);
        upload
    }

    fn ask(&mut self, cluster: &Cluster) {
        while self.room > 0
            && let Some(len) = self.lengths.pop_front()
        {
            let buffer = vec![0.0; len];
            let tag = Channel::Push.tag();
            self.arriving.push_back(cluster.ctx.start_recv_tagged(buffer, self.trainer, tag));
            self.room -= len as isize;
        }
    }

    /// The values of the next message.
    fn take(&mut self, cluster: &Cluster) -> Result<Vec<f32>> {
        let (values, _) = self.arriving.pop_front().expect("a message for each piece").wait()?;
        self.room += values.len() as isize;
        self.ask(cluster);
        Ok(values)
    }
}

/// Makes one update of the mean of `uploads`, which are summed in their order. One that lacks a
/// parameter or a row counts as zeros there.
pub(super) fn apply_mean(
    cluster: &Cluster,
    server: usize,
    store: &mut Store,
    uploads: &mut [Upload],
) -> Result<()> {
    let plan = &cluster.plan;
    let count = uploads.len();
    let rate = uploads[0].rate;
    let listed = uploads.iter().flat_map(|upload| &upload.parts).map(|part| part.parameter);
    for parameter in listed.collect::<BTreeSet<_>>() {
        let cut = &plan.cuts[parameter];
        let update = store.next_update(parameter, rate);
        let mut having: Vec<_> = (uploads.iter_mut())
            .filter(|upload| upload.parts.front().is_some_and(|part| part.parameter == parameter))
            .map(|upload| (upload.parts.pop_front().and_then(|part| part.rows), upload))
            .collect();
        if cut.is_table {
            let mut sums = RowSums::default();
            for (rows, upload) in having {
                if let Some(rows @ [_, ..]) = rows.as_deref() {
                    sums.add(rows, &upload.take(cluster)?);
                }
            }
            divide(&mut sums.values, count);
            for (&row, gradient) in sums.rows.iter().zip(sums.values.chunks(cut.width)) {
                let (block, range) = cut.locate(row);
                store.update(block, range, &update, gradient);
            }
            continue;
        }
        for block in plan.held(parameter, server) {
            let mut sum = having[0].1.take(cluster)?;
            for (_, upload) in &mut having[1..] {
                add(&mut sum, &upload.take(cluster)?);
            }
            divide(&mut sum, count);
            store.update(block, 0..sum.len(), &update, &sum);
        }
    }
    Ok(())
}
