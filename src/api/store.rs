//! Joining through a key-value store that the caller supplies.

use super::context::HeterParallelContext;
use crate::{
    bootstrap::{Environment, Options, Place, Progress, RootAddress, all_addresses},
    error::{Error, Result},
    net::random,
    topology::{Host, MAX_RANKS, Rank},
};
use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

const KEY: &str = "tierce/rank0";
/// The value is this version, the token, the port and the addresses, with spaces between.
const FORMAT: &str = "1";
/// How long another look at the key may take, and the pause between looks at a value that is not ours.
const LOOK: Duration = Duration::from_millis(100);

type StoreError = Box<dyn std::error::Error + Send + Sync>;

/// A place that all ranks can reach before they know each other, such as PyTorch's store.
///
/// Jobs that run at the same time need keys of their own. Whoever can read them can join the job. A value
/// that an earlier try has left does no harm, as long as [`set`](Self::set) replaces it.
pub trait Store {
    /// Publishes a value.
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError>;

    /// Waits up to `timeout` for a value.
    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, StoreError>;
}

/// What rank 0 publishes.
#[derive(PartialEq)]
struct Notice {
    token: String,
    port: u16,
    addresses: Vec<IpAddr>,
}

impl Notice {
    fn parse(value: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(value).ok()?.split_whitespace();
        words.next().filter(|&word| word == FORMAT)?;
        let token = words.next()?.into();
        let port = words.next()?.parse().ok()?;
        let addresses = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
        Some(Self { token, port, addresses })
    }

    fn to_bytes(&self) -> Vec<u8> {
        let addresses: Vec<_> = self.addresses.iter().map(IpAddr::to_string).collect();
        format!("{FORMAT} {} {} {}", self.token, self.port, addresses.join(" ")).into()
    }
}

impl HeterParallelContext {
    /// Joins a job through `store`, and waits for its other ranks. Rank 0 listens on a free port,
    /// and then publishes its addresses and a new token. To encrypt, all ranks also need the same
    /// token of their own, which never passes through the store.
    ///
    /// # Errors
    /// If `rank` is not below `world_size`, if the store fails, and as for [`from_env`](Self::from_env).
    pub fn from_store(
        store: &impl Store,
        rank: usize,
        world_size: usize,
        options: Options,
    ) -> Result<Self> {
        from_store_at(store, None, rank, world_size, options)
    }
}

/// As [`from_store`](HeterParallelContext::from_store), for a store that the user has placed on `host`.
/// The job then takes the network that leads there, before that of `MASTER_ADDR`.
pub fn from_store_at(
    store: &impl Store,
    host: Option<&str>,
    rank: usize,
    world_size: usize,
    options: Options,
) -> Result<HeterParallelContext> {
    if rank >= world_size || world_size > MAX_RANKS {
        return Err(Error::invalid(format!(
            "rank {rank} of {world_size} cannot join: expected a rank below a size of at most {MAX_RANKS}"
        )));
    }
    let environment = Environment::of_process();
    let master = environment.text("MASTER_ADDR");
    let meeting = Meeting {
        store,
        rank: Rank(rank),
        world_size,
        named: [host, master.as_deref()].into_iter().flatten().filter_map(Host::parse).collect(),
        secrecy: environment.secrecy(&options)?,
        timeout: environment.call_timeout(options.timeout)?,
        options,
    };
    if rank == 0 { meeting.publish() } else { meeting.follow() }
}

struct Meeting<'a, S> {
    store: &'a S,
    rank: Rank,
    world_size: usize,
    named: Vec<Host>,
    /// The user's token, and whether to encrypt.
    secrecy: (String, bool),
    timeout: Duration,
    options: Options,
}

impl<S: Store> Meeting<'_, S> {
    fn publish(&self) -> Result<HeterParallelContext> {
        let token = format!("{:016x}{:016x}", random(), random());
        let blank = Notice { token, port: 0, addresses: Vec::new() };
        self.join(&blank, self.timeout, |progress, chosen| {
            let Progress::Listening(port) = progress else { return Ok(()) };
            let addresses = chosen.map_or_else(all_addresses, |ip| vec![ip]);
            let notice = Notice { token: blank.token.clone(), port, addresses };
            self.store.set(KEY, &notice.to_bytes()).map_err(|cause| self.failed(cause))
        })
    }

    /// The notice may be that of an earlier try. So until rank 0 answers, this looks for a newer one.
    fn follow(&self) -> Result<HeterParallelContext> {
        let mut notice = self.await_notice()?;
        let deadline = Instant::now() + self.timeout;
        let mut patience = self.timeout;
        loop {
            let mut newer = None;
            let mut last_look = Instant::now();
            let joined = self.join(&notice, patience, |progress, _| {
                if progress == Progress::Searching && last_look.elapsed() > 2 * LOOK {
                    last_look = Instant::now();
                    let value = self.store.get(KEY, LOOK).unwrap_or_default();
                    newer = Notice::parse(&value).filter(|found| *found != notice);
                }
                newer.as_ref().map_or(Ok(()), |_| Err(Error::join("rank 0 has started again")))
            });
            let Some(newer) = newer else { return joined };
            notice = newer;
            patience = deadline.saturating_duration_since(Instant::now()).max(LOOK);
        }
    }

    fn await_notice(&self) -> Result<Notice> {
        let deadline = Instant::now() + self.timeout;
        let mut patience = self.timeout;
        loop {
            let value = self.store.get(KEY, patience).map_err(|cause| self.failed(cause))?;
            if let Some(notice) = Notice::parse(&value) {
                return Ok(notice);
            }
            std::thread::sleep(LOOK);
            patience = deadline.saturating_duration_since(Instant::now());
            if patience.is_zero() {
                return Err(self.failed("it was not written by this release of tierce".into()));
            }
        }
    }

    fn join(
        &self,
        Notice { token, port, addresses }: &Notice,
        timeout: Duration,
        watch: impl FnMut(Progress, Option<IpAddr>) -> Result<()>,
    ) -> Result<HeterParallelContext> {
        let mut options = self.options.clone();
        // The store itself is not encrypted, so its token is no secret from those who see the network.
        options.token = Some(match &self.secrecy {
            (secret, true) => format!("{token} {secret}"),
            (_, false) => token.clone(),
        });
        let place = Place {
            rank: self.rank,
            world_size: self.world_size,
            root_address: RootAddress::Published {
                addresses: addresses.clone(),
                port: *port,
                named: self.named.clone(),
            },
            // Each try has a token of its own, which says more than any launcher's variables.
            identity: String::new(),
        };
        options.timeout = Some(timeout);
        let context = HeterParallelContext::join(place, options, watch)?;
        context.set_timeout(self.timeout);
        Ok(context)
    }

    fn failed(&self, cause: StoreError) -> Error {
        Error::join(format!("{} cannot use {KEY:?} in the store: {cause}", self.rank))
    }
}
