//! What a node has, and what it lacks.

use super::cards::Cards;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use std::{fmt, net::IpAddr};
use tierce::Device;

#[derive(Serialize, Deserialize)]
pub struct Host {
    name: String,
    address: IpAddr,
    pub cards: Cards,
    cores: usize,
    open_files: u64,
    gpus: Result<usize, String>,
    /// Whether the kernel has NVIDIA's driver, even if it cannot be used.
    has_driver: bool,
    nccl: Result<Option<String>, String>,
}

impl Host {
    /// The job uses the cards at these addresses, of which the first names the node.
    pub fn here(cards: &[IpAddr]) -> Self {
        Self {
            name: rustix::system::uname().nodename().to_string_lossy().into(),
            address: cards[0],
            cards: Cards::here(cards),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            open_files: getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX),
            gpus: Device::count().map_err(|error| error.to_string()),
            has_driver: std::path::Path::new("/proc/driver/nvidia").exists(),
            nccl: Device::nccl_version().map_err(|error| error.to_string()),
        }
    }

    pub fn details(&self) -> String {
        let Self { cards, cores, open_files, .. } = self;
        let used = cards.used.iter().map(|card| format!("  interface: {card}\n"));
        let idle = cards.idle.iter().map(|card| format!("  not in use: {card}\n"));
        let cards: String = used.chain(idle).collect();
        let gpus = self.gpus.as_ref().map_or_else(|why| format!("none ({why})"), usize::to_string);
        let nccl =
            self.nccl.clone().map_or_else(|why| why, |found| found.unwrap_or("not found".into()));
        let version = env!("CARGO_PKG_VERSION");
        format!(
            "  tierce {version}; {cores} cores; up to {open_files} open files\n{cards}  GPUs: {gpus}\n  NCCL: {nccl}"
        )
    }

    /// Each with its remedy.
    pub fn problems(&self, ranks: usize, world_size: usize) -> Vec<(String, &'static str)> {
        let gpus = self.gpus.clone().unwrap_or(0);
        let checks = [
            (
                self.open_files < 2 * world_size as u64 + 64,
                "allows too few open files for this job",
                "raise `ulimit -Hn`",
            ),
            (
                self.has_driver && gpus == 0,
                "has NVIDIA's driver, but no GPU that can be used",
                "see its GPUs line",
            ),
            (
                gpus > 0 && ranks > gpus,
                "has more ranks than GPUs, so they are staged through the host",
                "start one rank for each GPU",
            ),
            (
                gpus > 1 && ranks > 1 && !matches!(self.nccl, Ok(Some(_))),
                "has several GPUs, but no NCCL that can be used",
                "put the folder of libnccl.so.2, 2.18 or later, in LD_LIBRARY_PATH, and pass that with -x",
            ),
        ];
        checks
            .into_iter()
            .filter(|check| check.0)
            .map(|(_, what, remedy)| (format!("{self} {what}"), remedy))
            .collect()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name.escape_debug(), self.address)
    }
}
