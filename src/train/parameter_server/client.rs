//! A trainer's side of each request. Each returns once the servers have carried it out.

use super::{
    batch::Batch,
    protocol::{Channel, Cluster, Message, Part, Request, TICK},
};
use crate::{Error, ErrorKind, Pending, Result, Synchrony};
use std::iter::zip;

fn wait_all<B, T>(calls: impl IntoIterator<Item = Pending<B, T>>) -> Result<()> {
    Ok(calls.into_iter().try_for_each(|call| call.wait().map(drop))?)
}

impl Cluster {
    fn servers(&self) -> std::ops::Range<usize> {
        self.rank_of(0)..self.ctx.world_size()
    }

    /// Sends each server its request. `settle` runs when they are on their way, and the commit
    /// follows it.
    fn submit(
        &self,
        channel: Channel,
        requests: impl Iterator<Item = Request>,
        settle: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let tag = Channel::Control.tag();
        let send = |(rank, request)| {
            self.ctx.start_send_tagged(Message::Request(request).encode(), rank, tag)
        };
        let sends: Vec<_> = zip(self.servers(), requests).map(send).collect();
        settle().and(wait_all(sends))?;
        self.ctx.send_tagged(&Message::Commit(channel).encode(), self.rank_of(0), tag)
    }

    /// For each server, the places in `rows` of those that it holds.
    fn deal(&self, parameter: usize, rows: &[usize]) -> Vec<Vec<usize>> {
        let mut places = vec![Vec::new(); self.plan.servers];
        let servers = rows.iter().map(|&row| self.plan.server_of(parameter, row));
        servers.enumerate().for_each(|(place, server)| places[server].push(place));
        places
    }

    pub(super) fn push(&self, batch: &Batch, in_round: bool) -> Result<()> {
        let Self { ctx, plan, .. } = self;
        let tag = Channel::Push.tag();
        let mut parts: Vec<_> = self.servers().map(|_| Vec::new()).collect();
        ctx.scope(|scope| {
            let mut blocks = Vec::new();
            let mut tables = Vec::new();
            for (&parameter, sum) in &batch.sums {
                let cut = &plan.cuts[parameter];
                if !cut.is_table {
                    for parts in &mut parts {
                        parts.push(Part { parameter, rows: None });
                    }
                    blocks.extend(plan.blocks_of(parameter).iter().map(|block| {
                        let values = &sum.values[block.elements.clone()];
                        scope.start_send_tagged(values, self.rank_of(block.server), tag)
                    }));
                    continue;
                }
                for (server, places) in self.deal(parameter, &sum.rows).iter().enumerate() {
                    let rows = Some(places.iter().map(|&place| sum.rows[place]).collect());
                    parts[server].push(Part { parameter, rows });
                    let row = |place: &usize| &sum.values[place * cut.width..][..cut.width];
                    let values = places.iter().map(row).collect::<Vec<_>>().concat();
                    if !values.is_empty() {
                        tables.push(scope.start_send_tagged(values, self.rank_of(server), tag));
                    }
                }
            }
            let request = |parts| Request::Push { rate: batch.rate, in_round, parts };
            // The values of a sync step are received only once it has its turn.
            let settle = || match self.synchrony {
                Synchrony::Sync => Ok(()),
                _ => wait_all(blocks).and(wait_all(tables)),
            };
            self.submit(Channel::Push, parts.into_iter().map(request), settle)?;
            self.servers().try_for_each(|rank| ctx.recv_tagged(&mut [0u8; 0], rank, tag).map(drop))
        })
    }

    /// Fills a buffer for each of some parameters.
    pub(super) fn pull(&self, wanted: Vec<(usize, &mut [f32])>) -> Result<()> {
        let parameters: Vec<_> = wanted.iter().map(|wanted| wanted.0).collect();
        self.ctx.scope(|scope| {
            let mut replies = Vec::new();
            for (parameter, mut rest) in wanted {
                for block in self.plan.blocks_of(parameter) {
                    let own;
                    (own, rest) = rest.split_at_mut(block.elements.len());
                    let from = self.rank_of(block.server);
                    let tag = Channel::Pull.tag();
                    replies.push(scope.start_recv_tagged(own, from, tag));
                }
            }
            let part = |&parameter: &usize| Part { parameter, rows: None };
            let requests =
                self.servers().map(|_| Request::Pull(parameters.iter().map(part).collect()));
            self.submit(Channel::Pull, requests, || Ok(())).and(wait_all(replies))
        })
    }

    pub(super) fn pull_rows(
        &self,
        parameter: usize,
        rows: &[usize],
        out: &mut [f32],
    ) -> Result<()> {
        let dealt = self.deal(parameter, rows);
        let width = self.plan.cuts[parameter].width;
        let expect = |(rank, places): (usize, &Vec<usize>)| {
            let buffer = vec![0f32; places.len() * width];
            (!places.is_empty())
                .then(|| self.ctx.start_recv_tagged(buffer, rank, Channel::Pull.tag()))
        };
        let replies: Vec<_> = zip(self.servers(), &dealt).map(expect).collect();
        let request = |places: &Vec<usize>| {
            let rows = Some(places.iter().map(|&place| rows[place]).collect());
            Request::Pull(vec![Part { parameter, rows }])
        };
        self.submit(Channel::Pull, dealt.iter().map(request), || Ok(()))?;
        for (reply, places) in zip(replies, &dealt) {
            let Some(reply) = reply else { continue };
            for (place, row) in zip(places, reply.wait()?.0.chunks(width)) {
                out[place * width..][..width].copy_from_slice(row);
            }
        }
        Ok(())
    }

    /// It may take any time, as long as the servers live.
    pub(super) fn run_command(&self, request: impl FnMut() -> Request) -> Result<()> {
        self.submit(Channel::Command, std::iter::repeat_with(request), || Ok(()))?;
        let mut outcome = Ok(());
        for rank in self.servers() {
            let problem = loop {
                if let Some((_, bytes)) = self.receive(Some(rank), Channel::Command, TICK)? {
                    break String::from_utf8_lossy(&bytes).into_owned();
                }
            };
            if !problem.is_empty() {
                outcome = Err(Error::new(ErrorKind::System, vec![rank], problem));
            }
        }
        outcome
    }
}
