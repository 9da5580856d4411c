//! The route of a large task between nodes: each GPU takes its share of the chunks over the network.
//!
//! | Half | For each segment |
//! | --- | --- |
//! | down | A kernel sorts the chunks by their owners, and NCCL reduce-scatters them. This rank's go to pinned memory, a slot at a time. |
//! | up | They come back as the network completes them. NCCL all-gathers them, and a kernel puts them in their places. |
//!
//! A task that does not reduce skips NCCL on the way down, and one that does not spread on the way up.
//! The chunks and their owners are those of the host's algorithm, so GPU nodes and CPU nodes share a
//! job. Each round goes down before the one before it comes up, so the network is never idle.

use super::{
    launch::{Launch, NodeReduction},
    proxy::Proxy,
    split_plan::{Chunk, Segment, SplitPlan},
};
use crate::{
    cuda::{Conversion, Flight, Move, Span},
    element::Encoding,
    engine::{call::Call, executor::Executor, performer::Memory, poll::retry, workspace::room},
    error::Result,
    op::{Fault, Shape, Task},
    topology::{LocalRank, Topology},
    transport::Votes,
};
use std::{ops::Range, task::Poll};

impl SplitPlan {
    pub fn scratch_bytes(&self, task: &Task, topology: &Topology) -> usize {
        if topology.ranks_here().len() == 1 {
            return 0;
        }
        let longest = self.segments().map(|segment| segment.share_bytes).max().unwrap_or(0);
        let reduction = NodeReduction::of_task(task, topology);
        reduction.map_or(Conversion::COPY, |how| how.before).target_bytes(self.ways * longest)
    }

    pub fn queue(&self, launch: &Launch, flight: &Flight) -> Result<()> {
        if launch.task.shape == Shape::AllGather {
            launch.keep_own_share()?;
        }
        let stages = |round: usize| {
            let segments = self.rounds.get(round).into_iter().flatten();
            segments.map(|segment| Stage { plan: self, segment, launch, flight })
        };
        stages(0).try_for_each(|stage| stage.down())?;
        for round in 0..self.rounds.len() {
            stages(round + 1).try_for_each(|stage| stage.down())?;
            stages(round).try_for_each(|stage| stage.up())?;
        }
        Ok(())
    }

    #[allow(unsafe_code)]
    pub async fn serve<C: Votes>(
        &self,
        call: &mut Call<'_, C>,
        task: &Task<'_>,
        proxy: &mut Proxy<'_, C>,
    ) -> Result<(), Fault> {
        let algorithm = call.agree(task).await?;
        let hierarchy = algorithm.hierarchy(call.topology, task.all_rounds(call.topology));
        let hierarchy = &hierarchy.expect("it has fixed chunks").between_nodes(&self.in_pinned);
        let mut executor =
            Executor::new(call.performer(task), hierarchy, call.steps, algorithm.stages());
        let mut downloads = self.segments().flat_map(|segment| &segment.downloads).peekable();
        let mut uploads = self.segments().flat_map(|segment| &segment.uploads).peekable();
        let mut landed = 0;
        let mut frame = Vec::new();
        retry(|| {
            // SAFETY: only chunks that have landed are touched, and none once it is released. A chunk's
            // place is used again only by one that lands after its upload.
            let pinned = unsafe { proxy.flight.pinned_bytes() };
            if let Some(slot) = downloads.peek()
                && proxy.poll_signal()?.is_ready()
            {
                self.decode(slot, pinned, &mut frame);
                landed = slot.end;
                downloads.next();
            }
            let ready_chunks = hierarchy.pieces_within(landed);
            let memory = Memory { input: &[], output: pinned, ready_chunks, is_lent: false };
            let is_done = executor.poll(memory)?.is_ready();
            let finished = hierarchy.fixed_within(executor.finished).min(landed);
            while let Some(slot) = uploads.next_if(|slot| slot.end <= finished) {
                self.encode(self.upload_encoding(task), slot, pinned, &mut frame);
                proxy.release();
                call.channel.note_progress();
            }
            if is_done && uploads.peek().is_none() { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    /// Turns the chunks of a slot that has landed into the values that the network adds up.
    fn decode(&self, slot: &Range<usize>, pinned: &mut [u8], frame: &mut Vec<u8>) {
        if self.encoding == Encoding::Exact {
            return;
        }
        for (chunk, start) in self.in_slot(slot, |chunk| chunk.is_downloaded) {
            let frame = room(frame, self.encoding.encoded_len(chunk.fixed.len));
            frame.copy_from_slice(&pinned[start..][..frame.len()]);
            self.encoding.decode(&mut pinned[start..][..chunk.fixed.len], frame);
        }
    }

    fn encode(
        &self,
        encoding: Encoding,
        slot: &Range<usize>,
        pinned: &mut [u8],
        frame: &mut Vec<u8>,
    ) {
        if encoding == Encoding::Exact {
            return;
        }
        for (chunk, start) in self.in_slot(slot, |chunk| chunk.is_uploaded) {
            let frame = room(frame, encoding.encoded_len(chunk.fixed.len));
            encoding.encode(frame, &pinned[start..][..chunk.fixed.len]);
            pinned[start..][..frame.len()].copy_from_slice(frame);
        }
    }
}

/// The device's work on one segment.
struct Stage<'a> {
    plan: &'a SplitPlan,
    segment: &'a Segment,
    launch: &'a Launch<'a>,
    flight: &'a Flight,
}

impl<'a> Stage<'a> {
    /// The chunks of a slot that pass `is_moved`, with their encoded bytes in pinned memory.
    fn in_slot(
        &self,
        slot: &Range<usize>,
        is_moved: fn(&Chunk) -> bool,
        encoding: Encoding,
    ) -> impl Iterator<Item = (&'a Chunk, Span<'a>)> {
        self.plan.in_slot(slot, is_moved).map(move |(chunk, start)| {
            (chunk, self.launch.pinned.slice(start..start + encoding.encoded_len(chunk.fixed.len)))
        })
    }

    /// In this order, their places in the scratch memory follow a pattern that a kernel can take.
    fn by_owner(&self) -> impl Iterator<Item = &'a Chunk> {
        let mut chunks: Vec<_> = self.plan.chunks[self.segment.chunks.clone()].iter().collect();
        chunks.sort_by_key(|chunk| chunk.owner);
        chunks.into_iter()
    }

    /// Some bytes of a rank's share, after `conversion`.
    fn in_share(&self, owner: LocalRank, range: Range<usize>, conversion: Conversion) -> Span<'a> {
        let start = self.plan.way(owner) * self.segment.share_bytes;
        let at = |position| conversion.target_bytes(start + position);
        self.launch.scratch.slice(at(range.start)..at(range.end))
    }

    fn in_scratch(&self, chunk: &Chunk, conversion: Conversion) -> Span<'a> {
        self.in_share(chunk.owner, chunk.in_share..chunk.in_share + chunk.fixed.len, conversion)
    }

    /// All the shares, and this rank's.
    fn shares(&self, conversion: Conversion) -> (Span<'a>, Span<'a>) {
        let each = self.segment.share_bytes;
        let all = self.in_share(LocalRank(0), 0..self.plan.ways * each, conversion);
        (all, self.in_share(self.launch.topology.local_rank(), 0..each, conversion))
    }

    fn down(&self) -> Result<()> {
        let Self { plan, segment, launch, flight } = *self;
        let contribution = launch.contribution();
        let reduction = launch.nccl.and(NodeReduction::of_task(launch.task, launch.topology));
        if let Some(NodeReduction { math, before, .. }) = reduction {
            let stretch =
                |chunk: &Chunk| (chunk.fixed.contribution.clone(), self.in_scratch(chunk, before));
            launch.read(contribution, before, self.by_owner().map(stretch))?;
            let (all, own) = self.shares(before);
            launch.on_nccl(|group| match plan.root_here {
                Some(root) => group.reduce(all, all, math, Some(root)),
                None => group.reduce_scatter(own, all, math),
            })?;
        }
        let encode = Conversion::wire(plan.encoding).map(|[encode, _]| encode);
        for slot in &segment.downloads {
            let chunks = self.in_slot(slot, |chunk| chunk.is_downloaded, plan.encoding);
            let source = |chunk: &Chunk| chunk.fixed.contribution.clone();
            if let Some(NodeReduction { before, after, .. }) = reduction {
                let moves =
                    chunks.map(|(chunk, to)| Move { to, from: self.in_scratch(chunk, before) });
                launch.convert(encode.unwrap_or(after), moves)?;
            } else if let Some(encode) = encode {
                let moves =
                    chunks.map(|(chunk, to)| Move { to, from: contribution.span(source(chunk)) });
                launch.convert(encode, moves)?;
            } else {
                launch.read(
                    contribution,
                    Conversion::COPY,
                    chunks.map(|(chunk, to)| (source(chunk), to)),
                )?;
            }
            flight.signal()?;
        }
        Ok(())
    }

    fn up(&self) -> Result<()> {
        let Self { plan, segment, launch, flight } = *self;
        let copy = Conversion::COPY;
        let is_shared = launch.nccl.is_some() && launch.task.shape.spreads();
        if is_shared {
            let kept = self.by_owner().filter(|chunk| chunk.is_downloaded && !chunk.is_uploaded);
            let stretch =
                |chunk: &Chunk| (chunk.fixed.contribution.clone(), self.in_scratch(chunk, copy));
            launch.read(launch.contribution(), copy, kept.map(stretch))?;
        }
        let encoding = plan.upload_encoding(launch.task);
        let decode = Conversion::wire(encoding).map(|[_, decode]| decode);
        for slot in &segment.uploads {
            flight.wait()?;
            let chunks = self.in_slot(slot, |chunk| chunk.is_uploaded, encoding);
            let target = |chunk: &Chunk| chunk.fixed.result.clone();
            if is_shared {
                let moves =
                    chunks.map(|(chunk, from)| Move { to: self.in_scratch(chunk, copy), from });
                launch.convert(decode.unwrap_or(copy), moves)?;
            } else if let Some(decode) = decode {
                let moves = chunks
                    .map(|(chunk, from)| Move { to: launch.output.span(target(chunk)), from });
                launch.convert(decode, moves)?;
            } else {
                launch.write(copy, chunks.map(|(chunk, from)| (target(chunk), from)))?;
            }
        }
        if !is_shared {
            return Ok(());
        }
        let (all, own) = self.shares(copy);
        launch.on_nccl(|group| match plan.root_here {
            Some(root) => group.broadcast(all, root),
            None => group.all_gather(all, own),
        })?;
        let stretch = |chunk: &Chunk| (chunk.fixed.result.clone(), self.in_scratch(chunk, copy));
        launch.write(copy, self.by_owner().map(stretch))
    }
}
