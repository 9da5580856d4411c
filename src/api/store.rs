//! Joining through a key-value store that the caller supplies.

use super::context::HeterParallelContext;
use crate::{
    bootstrap::{Environment, Options, RootAddress, all_addresses},
    error::{Error, Result},
    net::random,
    topology::{MAX_RANKS, Rank},
};
use std::{net::IpAddr, time::Duration};

const KEY: &str = "tierce/rank0";
/// The value is this version, the token, the port and the addresses, with spaces between.
const FORMAT: &str = "1";

type StoreError = Box<dyn std::error::Error + Send + Sync>;

/// A place that all ranks can reach before they know each other, such as PyTorch's store.
///
/// Each job needs keys of its own. Whoever can read them can join it.
pub trait Store {
    /// Publishes a value.
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError>;

    /// Waits up to `timeout` for a value.
    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, StoreError>;
}

fn parse(value: &[u8]) -> Option<(String, RootAddress)> {
    let mut words = str::from_utf8(value).ok()?.split_whitespace();
    words.next().filter(|&word| word == FORMAT)?;
    let token = words.next()?;
    let port = words.next()?;
    let addresses = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
    Some((token.into(), RootAddress::Published(addresses, port.parse().ok()?)))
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
        mut options: Options,
    ) -> Result<Self> {
        if rank >= world_size || world_size > MAX_RANKS {
            return Err(Error::invalid(format!(
                "rank {rank} of {world_size} cannot join: expected a rank below a size of at most {MAX_RANKS}"
            )));
        }
        let environment = Environment::of_process();
        let (secret, encrypts) = environment.secrecy(&options)?;
        let failed =
            |cause| Error::join(format!("rank {rank} cannot use {KEY:?} in the store: {cause}"));
        let (token, root_address) = if rank == 0 {
            (format!("{:016x}{:016x}", random(), random()), RootAddress::Published(Vec::new(), 0))
        } else {
            let timeout = environment.call_timeout(options.timeout)?;
            let value = store.get(KEY, timeout).map_err(failed)?;
            parse(&value)
                .ok_or_else(|| failed("it was not written by this release of tierce".into()))?
        };
        // The store itself is not encrypted, so its token is no secret from those who see the network.
        options.token = Some(if encrypts { format!("{token} {secret}") } else { token.clone() });
        Self::join(Rank(rank), world_size, root_address, options, |port, chosen| {
            if rank > 0 {
                return Ok(());
            }
            let addresses = chosen.map_or_else(all_addresses, |ip| vec![ip]);
            let addresses: Vec<_> = addresses.iter().map(IpAddr::to_string).collect();
            let value = format!("{FORMAT} {token} {port} {}", addresses.join(" "));
            store.set(KEY, value.as_bytes()).map_err(failed)
        })
    }
}
