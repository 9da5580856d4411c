//! NCCL's operations, on spans. What is only moved travels as bytes, so any type will do.

use super::{
    Communicator, Nccl,
    bindings::{ncclComm_t, ncclDataType_t as Type, ncclRedOp_t as Op},
    library::nccl,
};
use crate::{
    cuda::{Span, Stream},
    element::{DType, ReduceOp},
    error::Result,
    topology::LocalRank,
};

/// An operation on a type, as NCCL names them.
#[derive(Clone, Copy)]
pub(crate) struct Math {
    dtype: Type,
    size: usize,
    op: Op,
}

impl Math {
    /// `None` if NCCL lacks it, or might drop a NaN. A mean is a sum, since `ncclAvg` scales in
    /// the type's own precision and by the node's size.
    pub fn of(dtype: DType, op: ReduceOp) -> Option<Self> {
        let op = match op {
            ReduceOp::Sum | ReduceOp::Avg => Op::ncclSum,
            ReduceOp::Prod => Op::ncclProd,
            ReduceOp::Min if !dtype.is_float() => Op::ncclMin,
            ReduceOp::Max if !dtype.is_float() => Op::ncclMax,
            _ => return None,
        };
        let code = match dtype {
            DType::F16 => Type::ncclFloat16,
            DType::Bf16 => Type::ncclBfloat16,
            DType::F32 => Type::ncclFloat32,
            DType::F64 => Type::ncclFloat64,
            DType::I8 => Type::ncclInt8,
            DType::U8 => Type::ncclUint8,
            DType::I32 => Type::ncclInt32,
            DType::U32 => Type::ncclUint32,
            DType::I64 => Type::ncclInt64,
            DType::U64 => Type::ncclUint64,
            DType::I16 | DType::Bool => return None,
        };
        Some(Self { dtype: code, size: dtype.size(), op })
    }
}

/// An open group. An operation on no bytes is left out, by every rank that takes part in it.
pub(crate) struct Group<'a> {
    nccl: &'a Nccl,
    handle: ncclComm_t,
    stream: &'a Stream,
}

impl Communicator {
    /// Queues operations as one launch.
    pub fn launch(
        &self,
        stream: &Stream,
        track: usize,
        operations: impl FnOnce(&Group) -> Result<()>,
    ) -> Result<()> {
        let nccl = self.nccl;
        let launch = |handle| {
            // SAFETY: it takes no arguments.
            unsafe { nccl!(nccl, ncclGroupStart()) }?;
            let queued = operations(&Group { nccl, handle, stream });
            // SAFETY: as above. A group belongs to its thread, so it is ended whatever has failed.
            let is_on_stream = queued.and(unsafe { nccl!(nccl, ncclGroupEnd()) })?;
            // `NCCL_COMM_BLOCKING=0` overrides the configuration.
            if is_on_stream { Ok(()) } else { self.await_job(handle, &false.into()) }
        };
        self.device.while_current(|| self.with_handle(track, launch))
    }
}

macro_rules! queue {
    ($group:expr, $span:expr, $function:ident($($argument:expr),*)) => {{
        let Group { nccl, handle, stream } = *$group;
        let stream = stream.as_raw().cast();
        match $span.bytes {
            0 => Ok(()),
            // SAFETY: spans outlive the work on them, and each method's counts fit its spans.
            _ => unsafe { nccl!(nccl, $function($($argument,)* handle, stream)) }.map(drop),
        }
    }};
}

impl Group<'_> {
    /// To `root`, or to all. Only a rank that gets the result needs a `to`.
    pub fn reduce(&self, to: Span, from: Span, math: Math, root: Option<LocalRank>) -> Result<()> {
        let Math { dtype, size, op } = math;
        let source = from.address as _;
        let target = to.address as _;
        let count = from.bytes / size;
        match root {
            Some(root) => {
                queue!(self, from, ncclReduce(source, target, count, dtype, op, root.0 as i32))
            }
            None => queue!(self, from, ncclAllReduce(source, target, count, dtype, op)),
        }
    }

    /// In place, `to` is this rank's share of `from`.
    pub fn reduce_scatter(
        &self,
        to: Span,
        from: Span,
        Math { dtype, size, op }: Math,
    ) -> Result<()> {
        queue!(
            self,
            to,
            ncclReduceScatter(from.address as _, to.address as _, to.bytes / size, dtype, op)
        )
    }

    pub fn broadcast(&self, data: Span, root: LocalRank) -> Result<()> {
        let source = data.address as _;
        let target = data.address as _;
        let root = root.0 as i32;
        queue!(self, data, ncclBroadcast(source, target, data.bytes, Type::ncclUint8, root))
    }

    /// In place, `from` is this rank's share of `to`.
    pub fn all_gather(&self, to: Span, from: Span) -> Result<()> {
        queue!(
            self,
            from,
            ncclAllGather(from.address as _, to.address as _, from.bytes, Type::ncclUint8)
        )
    }

    pub fn send(&self, data: Span, to: LocalRank) -> Result<()> {
        queue!(self, data, ncclSend(data.address as _, data.bytes, Type::ncclUint8, to.0 as i32))
    }

    pub fn recv(&self, data: Span, from: LocalRank) -> Result<()> {
        queue!(self, data, ncclRecv(data.address as _, data.bytes, Type::ncclUint8, from.0 as i32))
    }
}
