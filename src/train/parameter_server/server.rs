//! A server's loop: it takes requests in, and carries them out in the order that the first gives.

use super::{
    checkpoint,
    protocol::{Channel, Cluster, Message, Part, Request, TICK},
    sequencer::Sequencer,
    store::Store,
    upload::{Upload, apply_mean},
};
use crate::{Error, Pending, Result, Synchrony};
use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};

pub(super) struct Server<'a> {
    cluster: &'a Cluster,
    /// Its place among the servers.
    place: usize,
    store: Store,
    sequencer: Option<Sequencer>,
    /// What awaits its turn, by trainer.
    uploads: HashMap<usize, Upload>,
    requests: HashMap<(usize, Channel), Request>,
    /// What is on its way out.
    values: Vec<Pending<Arc<[f32]>>>,
    notes: Vec<Pending<Vec<u8>>>,
    open_trainers: usize,
}

impl<'a> Server<'a> {
    pub fn new(cluster: &'a Cluster, place: usize, store: Store) -> Self {
        Self {
            cluster,
            place,
            store,
            sequencer: (place == 0).then(|| Sequencer::new(cluster.trainers)),
            uploads: HashMap::new(),
            requests: HashMap::new(),
            values: Vec::new(),
            notes: Vec::new(),
            open_trainers: cluster.trainers,
        }
    }

    pub fn run(mut self) -> Result<()> {
        let cluster = self.cluster;
        while self.open_trainers > 0 {
            let received = cluster.receive(None, Channel::Control, TICK)?;
            // A send that has failed has failed the context, so the next call tells.
            self.values.retain(|send| !send.ends_within(Duration::ZERO));
            self.notes.retain(|send| !send.ends_within(Duration::ZERO));
            if let Some((from, bytes)) = received {
                self.handle(from, postcard::from_bytes(&bytes).map_err(|_| self.nonsense(from))?)?;
            }
            self.sequencer.iter_mut().try_for_each(|sequencer| sequencer.attend(cluster))?;
        }
        Ok(self.notes.into_iter().try_for_each(|send| send.wait().map(drop))?)
    }

    fn nonsense(&self, from: usize) -> Error {
        self.cluster.fail(&format!("rank {from} sent a request that makes no sense"))
    }

    fn handle(&mut self, from: usize, message: Message) -> Result<()> {
        match message {
            Message::Request(Request::Push { rate, in_round, parts }) if self.can_push(&parts) => {
                let upload = Upload::new(self.cluster, (self.place, from), (rate, in_round), parts);
                self.uploads.insert(from, upload);
            }
            Message::Request(Request::Push { .. }) => return Err(self.nonsense(from)),
            Message::Request(request) => {
                drop(self.requests.insert((from, request.channel()), request))
            }
            Message::Commit(channel) => self.commit(from, channel)?,
            Message::Order(channel, trainers) => self.carry_out(channel, &trainers)?,
        }
        Ok(())
    }

    fn holds(&self, &Part { parameter, ref rows }: &Part) -> bool {
        let plan = &self.cluster.plan;
        let holds_row = |&row: &usize| {
            row < plan.cuts[parameter].rows() && plan.server_of(parameter, row) == self.place
        };
        parameter < plan.cuts.len() && rows.iter().flatten().all(holds_row)
    }

    fn can_push(&self, parts: &[Part]) -> bool {
        let cuts = &self.cluster.plan.cuts;
        parts.is_sorted_by(|a, b| a.parameter < b.parameter)
            && parts.iter().all(|p| self.holds(p) && cuts[p.parameter].is_table == p.rows.is_some())
    }

    fn commit(&mut self, trainer: usize, channel: Channel) -> Result<()> {
        let in_round = self.uploads.get(&trainer).is_some_and(|upload| upload.in_round);
        match &mut self.sequencer {
            Some(sequencer) if channel == Channel::Push && in_round => {
                sequencer.enter_round(trainer)
            }
            Some(_) => self.order(channel, vec![trainer])?,
            None => return Err(self.nonsense(trainer)),
        }
        let round = self.sequencer.as_mut().and_then(Sequencer::full_round);
        round.map_or(Ok(()), |trainers| self.order(Channel::Push, trainers))
    }

    fn order(&mut self, channel: Channel, trainers: Vec<usize>) -> Result<()> {
        let order = Message::Order(channel, trainers.clone()).encode();
        for server in 1..self.cluster.plan.servers {
            self.tell(self.cluster.rank_of(server), Channel::Control, order.clone());
        }
        self.carry_out(channel, &trainers)
    }

    fn tell(&mut self, rank: usize, channel: Channel, bytes: Vec<u8>) {
        self.notes.push(self.cluster.ctx.start_send_tagged(bytes, rank, channel.tag()));
    }

    fn carry_out(&mut self, channel: Channel, trainers: &[usize]) -> Result<()> {
        if channel == Channel::Push {
            return self.apply(trainers);
        }
        for &trainer in trainers {
            match self.requests.remove(&(trainer, channel)) {
                Some(Request::Pull(parts)) if parts.iter().all(|part| self.holds(part)) => {
                    parts.iter().for_each(|part| self.send_values(trainer, part));
                }
                Some(Request::Save { path, step }) => {
                    let saved =
                        checkpoint::save(self.cluster, &self.store, Path::new(&path), step)?;
                    if let Some(sequencer) = &mut self.sequencer {
                        sequencer.restart_clock();
                    }
                    self.tell(trainer, channel, saved.err().unwrap_or_default().into_bytes());
                }
                Some(Request::Close) => {
                    self.open_trainers -= 1;
                    if let Some(sequencer) = &mut self.sequencer {
                        sequencer.close(trainer);
                    }
                    self.tell(trainer, channel, Vec::new());
                }
                _ => return Err(self.nonsense(trainer)),
            }
        }
        Ok(())
    }

    fn apply(&mut self, trainers: &[usize]) -> Result<()> {
        let mut uploads = Vec::new();
        for trainer in trainers {
            uploads.push(self.uploads.remove(trainer).ok_or_else(|| self.nonsense(*trainer))?);
        }
        let at_once = if self.cluster.synchrony == Synchrony::Sync { uploads.len() } else { 1 };
        for together in uploads.chunks_mut(at_once.max(1)) {
            let rate = together[0].rate;
            if let Some(other) = together.iter().position(|upload| upload.rate != rate) {
                return Err(self.cluster.fail(&format!(
                    "the trainers' rates differ: rank {} has {rate} where rank {} has {}",
                    trainers[0], trainers[other], together[other].rate
                )));
            }
            apply_mean(self.cluster, self.place, &mut self.store, together)?;
        }
        trainers.iter().for_each(|&trainer| self.tell(trainer, Channel::Push, Vec::new()));
        Ok(())
    }

    fn send_values(&mut self, trainer: usize, &Part { parameter, ref rows }: &Part) {
        let Cluster { ctx, plan, .. } = self.cluster;
        let store = &self.store;
        let send = |values| ctx.start_send_tagged(values, trainer, Channel::Pull.tag());
        let blocks = plan.held(parameter, self.place).map(|block| store.values(block).clone());
        match rows.as_deref() {
            None => self.values.extend(blocks.map(send)),
            Some([]) => {}
            Some(rows) => {
                let places = rows.iter().map(|&row| plan.cuts[parameter].locate(row));
                let rows: Vec<_> =
                    places.map(|(block, range)| &store.values(block)[range]).collect();
                self.values.push(send(rows.concat().into()));
            }
        }
    }
}
