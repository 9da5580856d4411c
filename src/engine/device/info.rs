//! What ranks tell each other of their GPUs, to see whether they can share a communicator.

use crate::{
    cuda::{Communicator, Device, Disposable, Nccl},
    error::Result,
};
use bytemuck::{Pod, Zeroable};
use sha2::{Digest, Sha256};
use std::{collections::HashSet, sync::Arc};

/// The communicator of a node, or of a pair of its ranks.
pub(super) type SharedNccl = Arc<Disposable<Communicator>>;

/// What a rank tells its node about its GPU.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct DeviceInfo {
    bus_id: [u8; 32],
    /// A hash of `NCCL_HOSTID`. NCCL takes ranks that differ in it for different machines, and so
    /// lets them share a GPU.
    host_id: [u8; 32],
    /// 0 without NCCL.
    nccl_version: i32,
}

impl DeviceInfo {
    pub const NONE: Self = Self { bus_id: [0; _], host_id: [0; _], nccl_version: 0 };

    pub fn of(device: &Device) -> Result<Self> {
        let host_id = std::env::var_os("NCCL_HOSTID").unwrap_or_default();
        Ok(Self {
            bus_id: device.bus_id()?,
            host_id: Sha256::digest(host_id.as_encoded_bytes()).into(),
            nccl_version: Nccl::find().map_or(Ok(0), Nccl::version)?,
        })
    }
}

/// Why these ranks cannot share a communicator, if they cannot.
pub(super) fn obstacle(infos: &[DeviceInfo]) -> Option<&'static str> {
    let gpus: HashSet<_> = infos.iter().map(|info| (info.host_id, info.bus_id)).collect();
    if gpus.len() < infos.len() {
        Some("ranks share a GPU, which NCCL refuses")
    } else if infos.iter().any(|info| info.nccl_version == 0) {
        Some("NCCL is missing (libnccl.so.2 is not on LD_LIBRARY_PATH)")
    } else if infos.iter().any(|info| info.nccl_version != infos[0].nccl_version) {
        Some("ranks have different versions of NCCL")
    } else {
        None
    }
}
