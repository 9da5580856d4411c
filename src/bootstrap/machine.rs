//! What a process can tell of the machine that it runs on.

use crate::{limits::file_size_limit, net::random};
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
    /// How many cores' worth of time its control group may use, if that is fewer.
    pub quota: Option<usize>,
    /// The same for the processes that share that quota.
    pub control_group: u64,
    pub file_size_limit: Option<u64>,
}

impl Machine {
    pub fn here(can_share_memory: bool) -> Self {
        static SALT: LazyLock<u64> = LazyLock::new(random);
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let namespace = |kind| {
            std::fs::metadata(format!("/proc/thread-self/ns/{kind}")).map_or(0, |file| file.ino())
        };
        let boot = read("/proc/sys/kernel/random/boot_id");
        let user = rustix::process::geteuid().as_raw();
        let domain = format!("{boot} {} {user}", namespace("net"));
        // Each container sees its own group as the root.
        let control_group = format!("{} {}", namespace("cgroup"), read("/proc/self/cgroup"));
        let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
        let cores = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let cores: Vec<_> = cores.map(|core| core as u16).collect();
        let usable = std::thread::available_parallelism().ok().map(usize::from);
        Self {
            kernel: digest(&boot),
            process: *SALT ^ u64::from(std::process::id()),
            memory_domain: if can_share_memory { digest(&domain) } else { random() },
            quota: usable.filter(|&usable| usable < cores.len()),
            cores,
            control_group: digest(&control_group),
            file_size_limit: file_size_limit(),
        }
    }
}
