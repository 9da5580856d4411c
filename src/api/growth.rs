//! Taking newcomers into a running job.
//!
//! The members and the newcomers form a new job, just as a job first forms, so that they share memory, test
//! their links and find their sites. The members then vote in the old context on whether to go over to it.

use super::{context::HeterParallelContext, lineage::Lineage};
use crate::{
    bootstrap::{Offer, Progress, Waiting, all_addresses},
    control::{Doubt, DoubtStep, Fate, Membership, ShrinkStep, Verdict},
    element::{ReduceOp, Wire},
    error::{Error, ErrorKind, Result},
    net::random,
    topology::{MAX_RANKS, Rank},
};
use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

/// The members wait for a newcomer that has frozen for this long, and for so many round trips more.
const PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_TRIPS: u32 = 50;
const PATIENCE_PER_RANK: Duration = Duration::from_millis(5);
/// Rank 0's offer fits in so many bytes, with so many of its addresses.
const OFFER_BYTES: usize = 1024;
const MAX_ADDRESSES: usize = 48;
/// How often a member in doubt looks for news.
const LOOK: Duration = Duration::from_millis(2);

impl HeterParallelContext {
    /// Admits the processes that are waiting to join, and returns a context of the members and then those
    /// newcomers. Every member calls it. If nobody is waiting, it costs one small allreduce and returns `None`.
    ///
    /// A newcomer is a process that calls [`from_env`](Self::from_env) with `TIERCE_JOIN` set. It has none
    /// of the program's state, so send it that next. One that dies while it joins is left out.
    ///
    /// This context and its groups go on working among the old members, but only the larger context can
    /// shrink or grow from then on. Drop the old ones, since they hold links and threads of their own.
    ///
    /// ```no_run
    /// let mut ctx = tierce::HeterParallelContext::from_env()?;
    /// let mut weights = vec![0f32; 1000];
    /// loop {
    ///     ctx.broadcast(&mut weights, 0)?;
    ///     ctx = loop {
    ///         // One step of training goes here.
    ///         if let Some(larger) = ctx.grow()? {
    ///             break larger;
    ///         }
    ///     };
    /// }
    /// # Ok::<(), tierce::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for any collective. After the loss of a member, either every survivor gets an error or `None`, and
    /// shrinks this context, or every survivor gets the larger one, and shrinks that.
    pub fn grow(&self) -> Result<Option<Self>> {
        let mut waiting = [self.count_newcomers()? as u64];
        self.all_reduce(&mut waiting, ReduceOp::Sum)?;
        if waiting == [0] {
            return Ok(None);
        }
        let ballot = self.lineage.ballot();
        let membership = self.inner.membership();
        let members = membership.members().into();
        let verdicts =
            Membership::open(membership.job.clone(), ballot.id, members, self.timeout())?;
        let newcomers = membership.job.invitation.wait_list.take();
        let larger = match self.form_larger(&newcomers, &verdicts) {
            Ok(larger) => larger,
            Err(problem) => {
                membership
                    .job
                    .log(|| tracing::info!("no newcomer has joined this time: {problem}"));
                verdicts.announce(Verdict::Stay as u64);
                drop(newcomers);
                return self.all_reduce(&mut [0u8], ReduceOp::Min).map(|()| None);
            }
        };

        self.lineage.is_outgrown.store(true, Relaxed);
        let mut has_larger = [1u8];
        let voted = self.all_reduce(&mut has_larger, ReduceOp::Min);
        let verdict = match &voted {
            Ok(()) if has_larger == [1] => Some(Verdict::Grow),
            Ok(()) => Some(Verdict::Stay),
            Err(_) => self.settle_doubt(&ballot, &verdicts),
        };
        verdicts.announce(verdict.map_or(0, |verdict| verdict as u64));
        if verdict == Some(Verdict::Grow) {
            larger.inner.membership().job.welcome_newcomers()?;
            // This lets the newcomers go on. If it fails, so does the program's first call.
            let _ = larger.barrier();
            return Ok(Some(larger));
        }
        self.lineage.is_outgrown.store(verdict.is_none(), Relaxed);
        if verdict.is_some() {
            larger.abort("the members have stayed in their old job");
        }
        voted.map(|()| None)
    }

    /// How many newcomers are waiting at this process. From the first call on, the job is elastic.
    pub(super) fn count_newcomers(&self) -> Result<usize> {
        let job = &self.inner.membership().job;
        job.check_origin()?;
        self.check_not_outgrown("grow")?;
        if !job.invitation.wait_list.is_open() {
            job.welcome_newcomers()?;
        }
        Ok(job.invitation.wait_list.count())
    }

    pub(super) fn check_not_outgrown(&self, call: &str) -> Result<()> {
        if !self.lineage.is_outgrown.load(Relaxed) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{call} is refused: this context's members have grown into a larger one, or may have, so call it \
             on the context that `grow` has returned"
        )))
    }

    /// Whatever fails, the members have made the same calls in this context, or it has failed.
    fn form_larger(&self, newcomers: &[Waiting], verdicts: &Membership) -> Result<Self> {
        let mut counts = vec![0; self.world_size()];
        self.all_gather(&[newcomers.len() as u64], &mut counts)?;
        let ranks_before =
            |member| self.world_size() + counts[..member].iter().sum::<u64>() as usize;
        let world_size = ranks_before(counts.len());
        if world_size == self.world_size() || world_size > MAX_RANKS {
            return Err(Error::join(format!("the job would have {world_size} ranks")));
        }

        let invite = |offer: &Offer| {
            for (newcomer, rank) in newcomers.iter().zip(ranks_before(self.rank())..) {
                newcomer.offer(Offer { rank: Rank(rank), ..offer.clone() });
            }
        };
        let is_still_wanted = || {
            let is_given_up = newcomers.iter().any(Waiting::is_gone)
                || verdicts.announcements().iter().any(Option::is_some)
                || self.fates().iter().any(|&fate| fate != Fate::Live);
            if is_given_up {
                Err(Error::join("a newcomer or a member has dropped out"))
            } else {
                Ok(())
            }
        };
        let job = &self.inner.membership().job;
        let (larger, patience) = if self.rank() == 0 {
            let mut offer = self.make_offer(world_size);
            let mut has_shared = false;
            let joined = job.join_larger(&offer.clone(), |progress| {
                let Progress::Listening(port) = progress else { return is_still_wanted() };
                offer.port = port;
                has_shared = true;
                self.share_offer(Some(&offer)).map(|offer| invite(&offer))
            });
            if !has_shared {
                let _ = self.share_offer(None);
            }
            (joined?, offer.patience)
        } else {
            let offer = Offer { rank: Rank(self.rank()), ..self.share_offer(None)? };
            invite(&offer);
            (job.join_larger(&offer, |_| is_still_wanted())?, offer.patience)
        };
        let larger =
            Self::of_job(larger, patience, |_| self.inner.binding().derive(), self.inner.wires())?;
        larger.set_timeout(self.timeout());
        Ok(larger)
    }

    /// Rank 0's own, which lacks the port.
    fn make_offer(&self, world_size: usize) -> Offer {
        let job = &self.inner.membership().job;
        let chosen = job.invitation.public_address.or(job.invitation.interface);
        let mut addresses = chosen.map_or_else(all_addresses, |ip| vec![ip]);
        let network = job.peer(job.me()).address.ip();
        addresses.sort_by_key(|&ip| (!ip.is_loopback(), ip != network));
        addresses.truncate(MAX_ADDRESSES);
        let wires = self.inner.wires();
        let place = |wire| Wire::ALL.iter().position(|&known| known == wire).unwrap_or(0);
        Offer {
            rank: Rank(0),
            world_size,
            identity: format!("growth {:016x}", random()),
            addresses,
            port: 0,
            network,
            patience: PATIENCE
                + PATIENCE_TRIPS * job.round_trip()
                + PATIENCE_PER_RANK * world_size as u32,
            wires: [wires.inside, wires.between].map(place),
            job_port: job.invitation.wait_list.port,
        }
    }

    /// Gives every member rank 0's offer. Fails if that has none, since it cannot listen.
    fn share_offer(&self, own: Option<&Offer>) -> Result<Offer> {
        let mut bytes = [0; OFFER_BYTES];
        postcard::to_slice(&own, &mut bytes).expect("an offer fits");
        self.broadcast(&mut bytes, 0)?;
        let offer = postcard::from_bytes::<Option<Offer>>(&bytes).ok().flatten();
        offer.ok_or_else(|| Error::join("rank 0 cannot listen"))
    }

    /// Returns `None` if this member cannot learn the verdict, and so must stop.
    fn settle_doubt(&self, ballot: &Lineage, verdicts: &Membership) -> Option<Verdict> {
        let announced = || -> Vec<_> {
            verdicts.announcements().into_iter().map(|word| Verdict::of(word?)).collect()
        };
        let start = Instant::now();
        let mut doubt = Doubt::default();
        while start.elapsed() < self.timeout() {
            let ranks = match doubt.step(self.rank(), &self.fates(), &announced()) {
                DoubtStep::Adopt(verdict) => return Some(verdict),
                DoubtStep::Shrink(ShrinkStep::Meet(ranks)) => ranks,
                DoubtStep::Shrink(ShrinkStep::GivenUp | ShrinkStep::Outnumbered(_)) => return None,
                DoubtStep::Shrink(ShrinkStep::AwaitLease | ShrinkStep::AwaitNews) => {
                    self.inner.membership().job.hook.consult().ok()?;
                    std::thread::sleep(LOOK);
                    continue;
                }
            };
            let lineage = ballot.group(&self.processes(&ranks));
            let meeting =
                Self::around(self.open(&ranks, &lineage, self.timeout()).ok()?, ranks, lineage);
            let barrier = meeting.start_barrier();
            while !barrier.ends_within(LOOK) {
                if doubt.heard(&announced()).is_some() {
                    meeting.abort("another member knows the verdict");
                }
            }
            match barrier.wait().map_err(Error::from) {
                Ok(()) => return Some(Verdict::Grow),
                Err(error) if error.kind() == ErrorKind::Timeout => return None,
                Err(_) => {}
            }
        }
        None
    }
}
