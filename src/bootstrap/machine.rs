//! What a process can tell of the machine that it runs on.

use crate::net::random;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::{os::unix::fs::MetadataExt, sync::LazyLock};

fn digest(text: &str) -> u64 {
    bytemuck::pod_read_unaligned(&Sha256::digest(text)[..8])
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Machine {
    /// The same for all containers on one kernel, which compete for its cores.
    pub kernel: u64,
    pub process: u64,
    /// Sharing memory takes one kernel, one user, and one namespace of abstract sockets.
    pub memory_domain: u64,
    /// The cores that this process may use.
    pub cores: Vec<u16>,
}

impl Machine {
    pub fn here(can_share_memory: bool) -> Self {
        static SALT: LazyLock<u64> = LazyLock::new(random);
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let network = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
        let domain = format!("{boot} {network} {}", rustix::process::geteuid().as_raw());
        let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
        let cores = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        // A container's quota may be for fewer cores than it sees.
        let quota = std::thread::available_parallelism().map_or(usize::MAX, usize::from);
        Self {
            kernel: digest(&boot),
            process: *SALT ^ u64::from(std::process::id()),
            memory_domain: if can_share_memory { digest(&domain) } else { random() },
            cores: cores.take(quota).map(|core| core as u16).collect(),
        }
    }
}
