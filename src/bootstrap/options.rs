//! Settings that a program can give in place of variables.

use crate::element::Wire;
use std::{fmt, net::IpAddr, ops::RangeInclusive, path::PathBuf, time::Duration};

/// The GPU to use, and a twin for each `TIERCE_` variable. One that is set overrides its variable.
///
/// ```
/// let mut options = tierce::Options::default();
/// options.timeout = Some(std::time::Duration::from_secs(60));
/// let ctx = tierce::HeterParallelContext::from_env_with(options)?;
/// # Ok::<(), tierce::Error>(())
/// ```
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// The GPU's number among the visible ones. See [`device`](crate::HeterParallelContext::device).
    pub device: Option<usize>,
    /// `TIERCE_IFACE`: the interface, address or CIDR block at which this rank is reached, or a list of
    /// them with commas. All of those carry data, and the first names the node. By default, the
    /// address that routes to rank 0.
    pub iface: Option<String>,
    /// `TIERCE_ADDRESS`: the address at which others reach this node, where no interface has it.
    pub address: Option<IpAddr>,
    /// `TIERCE_SITE`: the name of this node's site. Ranks with one name are near each other. By
    /// default, sites are found by measuring.
    pub site: Option<String>,
    /// `TIERCE_PORT`: where rank 0 listens. By default `MASTER_PORT`. `torchrun` holds that one, so
    /// there it is the first of [`ports`](Self::ports), or one from 10000 to 25999 that follows from it.
    pub port: Option<u16>,
    /// `TIERCE_PORTS`: where else ranks may listen, such as `40000-40099`. By default, on any free port.
    pub ports: Option<RangeInclusive<u16>>,
    /// `TIERCE_JOIN`: nodes of a running job, as `host[:port],…`. `from_env` then joins that job through any
    /// of them, and needs no rank. See [`grow`](crate::HeterParallelContext::grow).
    pub join: Option<String>,
    /// `TIERCE_ELASTIC`: whether newcomers may wait for a place from the start. Otherwise they may from the
    /// first [`grow`](crate::HeterParallelContext::grow) on.
    pub elastic: Option<bool>,
    /// `TIERCE_TIMEOUT`: how long to wait for live ranks to join, or to enter a call. 600 seconds
    /// by default.
    pub timeout: Option<Duration>,
    /// `TIERCE_PEER_TIMEOUT`: the silence after which a rank is lost. 30 seconds by default. Rank
    /// 0's value holds for the job.
    pub peer_timeout: Option<Duration>,
    /// `TIERCE_TOKEN`: the job's secret, which every connection must prove.
    pub token: Option<String>,
    /// `TIERCE_ENCRYPT`: whether everything between nodes is encrypted, which needs a token. Off by default.
    pub encrypt: Option<bool>,
    /// `TIERCE_WIRE`: how large sums and means travel between nodes. Exact by default.
    pub wire: Option<Wire>,
    /// `TIERCE_SITE_WIRE`: how they travel between sites. By default, as between other nodes.
    pub site_wire: Option<Wire>,
    /// `TIERCE_TRACE`: a folder for a timeline of all ranks' calls. None by default.
    pub trace: Option<PathBuf>,
    /// `TIERCE_LOG`: what goes to standard error, such as `debug` or `tierce::control=info`. By
    /// default, warnings, or everything to the program's own `tracing` subscriber if it has one.
    pub log: Option<String>,
}

/// Leaves the token out.
impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("device", &self.device)
            .field("wire", &self.wire)
            .field("site_wire", &self.site_wire)
            .field("iface", &self.iface)
            .field("site", &self.site)
            .field("port", &self.port)
            .field("ports", &self.ports)
            .field("join", &self.join)
            .field("elastic", &self.elastic)
            .field("address", &self.address)
            .field("encrypt", &self.encrypt)
            .field("timeout", &self.timeout)
            .field("peer_timeout", &self.peer_timeout)
            .field("trace", &self.trace)
            .field("log", &self.log)
            .finish_non_exhaustive()
    }
}
