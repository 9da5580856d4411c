//! Calls on device memory. NCCL is the level inside a node, and pinned memory joins it to the
//! executor. All of it is written against a channel, and knows nothing of the real links.

mod binding;
mod bounce;
mod collective;
mod gpu;
mod node;
mod one_node;
mod stage;
mod staged;

pub(crate) use binding::DeviceBinding;
pub(super) use bounce::carry;
pub(super) use collective::DeviceCall;
pub(super) use gpu::Gpu;
