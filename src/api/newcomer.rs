//! Joining a job that is already running.

use super::context::HeterParallelContext;
use crate::{
    bootstrap::{
        Environment, Invitation, Newcomer, Offer, Options, Place, RootAddress, Settings, WaitList,
    },
    control::Job,
    element::{Wire, Wires},
    engine::DeviceBinding,
    error::{Error, ErrorKind, Result},
    net::Socket,
    topology::{Host, Rank},
};
use std::time::{Duration, Instant};

/// The members have this much longer than a newcomer, so that it hears why they could not form a job.
const MEMBERS_MARGIN: Duration = Duration::from_secs(1);
/// Each try that fails slowly holds up the members, so a newcomer gives up after so many.
const MAX_SLOW_FAILURES: u32 = 2;
const SLOW: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(100);

impl HeterParallelContext {
    /// Waits until the job that has one of these nodes admits this process.
    pub(super) fn join_running_job(nodes: Vec<(Host, u16)>, options: Options) -> Result<Self> {
        Job::make_room(Rank(0), 2)?;
        let environment = Environment::of_process();
        let device = options.device;
        let settings = environment.settings(options)?;
        let no_place = Place {
            rank: Rank(0),
            world_size: 0,
            root_address: RootAddress::Listed(Vec::new()),
            identity: String::new(),
        };
        let own = Invitation::new(no_place, &settings, &environment, 0);
        // Its launcher knows which of the node's GPUs is free, whereas the order of ranks does not.
        let local_rank = environment.text("LOCAL_RANK").and_then(|text| text.parse().ok());
        let binding = |by_order| DeviceBinding::new(device, local_rank.unwrap_or(by_order));

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime =
            runtime.map_err(|cause| Error::system("wait for a place in the job", cause))?;
        let mut newcomer = Newcomer::new(nodes, environment.is_restart(), settings.timeout);
        let mut slow_failures = 0;
        let outcome = loop {
            let wait = || runtime.block_on(newcomer.await_offer(&own));
            let (offer, member) = match tracing::dispatcher::with_default(&settings.log, wait) {
                Ok(offered) => offered,
                Err(error) => break Err(error),
            };
            let start = Instant::now();
            let error = match Self::accept(&offer, &member, &own, &settings, binding) {
                Ok(context) => break Ok(context),
                Err(error) => error,
            };
            // If rank 0 is missing or at fault, it is out of this newcomer's reach.
            let is_own = error.ranks().iter().any(|&rank| rank == 0 || rank == offer.rank.0);
            let is_slow = start.elapsed() > SLOW && error.kind() != ErrorKind::RankLost;
            slow_failures += u32::from(is_own && is_slow);
            let is_passing = match error.kind() {
                ErrorKind::RankLost | ErrorKind::Aborted | ErrorKind::Timeout => true,
                ErrorKind::Join | ErrorKind::System => {
                    !error.ranks().is_empty() && (is_slow || !is_own)
                }
                _ => false,
            };
            if !is_passing || slow_failures == MAX_SLOW_FAILURES {
                break Err(error);
            }
            tracing::dispatcher::with_default(&settings.log, || {
                tracing::info!("joining again, after: {error}")
            });
            drop(member);
            std::thread::sleep(PAUSE);
        };
        runtime.shutdown_background();
        outcome
    }

    /// `member` is the connection on which the offer came.
    fn accept(
        offer: &Offer,
        member: &Socket,
        own: &Invitation,
        settings: &Settings,
        binding: impl Fn(usize) -> DeviceBinding,
    ) -> Result<Self> {
        Job::make_room(offer.rank, offer.world_size)?;
        let invitation = Invitation {
            timeout: offer.patience.saturating_sub(MEMBERS_MARGIN),
            wait_list: WaitList::new(offer.job_port),
            ..own.accepting(offer)
        };
        let withdrawn =
            || Error::new(ErrorKind::Aborted, Vec::new(), "the members have withdrawn their offer");
        let watch = |_| if member.is_closed() { Err(withdrawn()) } else { Ok(()) };
        let job = Job::join(invitation, settings.log.clone(), watch)?;
        settings.trace.iter().try_for_each(|folder| job.start_trace(folder))?;
        let [inside, between] =
            offer.wires.map(|place| Wire::ALL.get(place).copied().unwrap_or_default());
        let context =
            Self::of_job(job.clone(), offer.patience, binding, Wires { inside, between })?;
        context.set_timeout(settings.timeout);
        // The members enter this only once they have agreed to go on in this job.
        context.barrier()?;
        job.welcome_newcomers()?;
        Ok(context)
    }
}
