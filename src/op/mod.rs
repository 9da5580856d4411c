//! A call as a value: [`Op`], its checks, and the signature that ranks compare.

mod buffer;
mod call;
mod check;
mod fault;
mod host_slice;
mod shares;
mod signature;
mod task;

pub use buffer::{Buffer, BufferMut};
pub(crate) use buffer::{BufferList, Input, Operand, Output, Readable, Typed, Writable};
pub(crate) use call::{Buffers, Op};
pub use call::{Class, Kind};
pub(crate) use check::{Bounds, Checker};
pub(crate) use fault::{Attempt, Fault, Trouble};
pub use host_slice::HostSlice;
pub(crate) use shares::{Shares, View};
pub use signature::Collective;
pub(crate) use signature::Signature;
pub(crate) use task::{OwnedTask, Rounds, Shape, Task};
