//! What Python can ask of a context, and the library's call for each request.

use pyo3::{exceptions::PyValueError, prelude::*};
use std::pin::Pin;
use tierce::{BufferMut, Element, HeterParallelContext, Pending, ReduceOp, Result};

/// A call, less its input and output. Those that work in place use only the output.
#[pyclass(frozen, module = "tierce._native")]
pub enum Request {
    Barrier(),
    AllReduce { op: Op },
    Broadcast { root: usize },
    Reduce { op: Op, root: usize },
    AllGather(),
    AllGatherInPlace(),
    AllGatherVarying { counts: Vec<usize> },
    ReduceScatter { op: Op },
    AllToAll { sent: Vec<usize>, expected: Vec<usize> },
    Gather { root: usize },
    Scatter { root: usize },
    Send { to: usize, tag: u64 },
    Recv { sender: Option<usize>, tag: u64 },
}

/// In Python, PyTorch's name for it.
#[derive(Clone, Copy)]
pub struct Op(ReduceOp, &'static str);

const OPS: [Op; 8] = [
    Op(ReduceOp::Sum, "SUM"),
    Op(ReduceOp::Avg, "AVG"),
    Op(ReduceOp::Prod, "PRODUCT"),
    Op(ReduceOp::Min, "MIN"),
    Op(ReduceOp::Max, "MAX"),
    Op(ReduceOp::BitAnd, "BAND"),
    Op(ReduceOp::BitOr, "BOR"),
    Op(ReduceOp::BitXor, "BXOR"),
];

impl FromPyObject<'_, '_> for Op {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let name: &str = object.extract()?;
        let known = OPS.into_iter().find(|op| op.1 == name);
        known.ok_or_else(|| PyValueError::new_err(format!("there is no operation {name}")))
    }
}

impl<'py> IntoPyObject<'py> for Op {
    type Target = pyo3::types::PyString;
    type Output = Bound<'py, Self::Target>;
    type Error = std::convert::Infallible;

    fn into_pyobject(self, py: Python<'py>) -> Result<Self::Output, Self::Error> {
        self.1.into_pyobject(py)
    }
}

/// How a call ended: for a receive, with its sender.
pub type Outcome = Result<Option<usize>>;
pub type Started = Pin<Box<dyn Future<Output = Outcome> + Send>>;

/// The outcome is taken on one of the library's threads, and `Context.acknowledge` tells the library
/// when an error reaches the program.
fn erase<B: Send + 'static>(pending: Pending<B>) -> Started {
    Box::pin(async { Ok(pending.unacknowledged().await.map(|_| None)?) })
}

impl Request {
    pub fn run<T: Element>(&self, ctx: &HeterParallelContext, i: &[T], o: &mut [T]) -> Result<()> {
        match *self {
            Self::Barrier() => ctx.barrier(),
            Self::AllReduce { op } => ctx.all_reduce(o, op.0),
            Self::Broadcast { root } => ctx.broadcast(o, root),
            Self::Reduce { op, root } => ctx.reduce(o, op.0, root),
            Self::AllGather() => ctx.all_gather(i, o),
            Self::AllGatherInPlace() => ctx.all_gather_in_place(o),
            Self::AllGatherVarying { ref counts } => ctx.all_gather_varying(i, o, counts),
            Self::ReduceScatter { op } => ctx.reduce_scatter(i, o, op.0),
            Self::AllToAll { ref sent, ref expected } => {
                ctx.all_to_all_varying(i, o, sent, expected)
            }
            Self::Gather { root } => ctx.gather(i, o, root),
            Self::Scatter { root } => ctx.scatter(i, o, root),
            Self::Send { to, tag } => ctx.send_tagged(i, to, tag),
            Self::Recv { sender, tag } => ctx.recv_tagged(o, sender, tag).map(drop),
        }
    }

    pub fn start<T: Element, B>(&self, ctx: &HeterParallelContext, i: B, o: B) -> Started
    where
        B: BufferMut<T> + Send + 'static,
    {
        match *self {
            Self::Barrier() => erase(ctx.start_barrier()),
            Self::AllReduce { op } => erase(ctx.start_all_reduce(o, op.0)),
            Self::Broadcast { root } => erase(ctx.start_broadcast(o, root)),
            Self::Reduce { op, root } => erase(ctx.start_reduce(o, op.0, root)),
            Self::AllGather() => erase(ctx.start_all_gather(i, o)),
            Self::AllGatherInPlace() => erase(ctx.start_all_gather_in_place(o)),
            Self::AllGatherVarying { ref counts } => {
                erase(ctx.start_all_gather_varying(i, o, counts))
            }
            Self::ReduceScatter { op } => erase(ctx.start_reduce_scatter(i, o, op.0)),
            Self::AllToAll { ref sent, ref expected } => {
                erase(ctx.start_all_to_all_varying(i, o, sent, expected))
            }
            Self::Gather { root } => erase(ctx.start_gather(i, o, root)),
            Self::Scatter { root } => erase(ctx.start_scatter(i, o, root)),
            Self::Send { to, tag } => erase(ctx.start_send_tagged(i, to, tag)),
            Self::Recv { sender, tag } => {
                let pending = ctx.start_recv_tagged(o, sender, tag);
                Box::pin(async { Ok(Some(pending.unacknowledged().await?.1)) })
            }
        }
    }
}

/// Evaluates `$body` with `$type` as the element type that PyTorch calls `$name`.
macro_rules! with_type {
    ($name:expr, $type:ident => $body:expr) => {
        with_type!($name, $type => $body;
            "float32" f32, "float64" f64, "float16" tierce::f16, "bfloat16" tierce::bf16,
            "int8" i8, "int16" i16, "int32" i32, "int64" i64,
            "uint8" u8, "uint32" u32, "uint64" u64, "bool" bool)
    };
    ($name:expr, $type:ident => $body:expr; $($known:literal $element:ty),*) => {
        match $name {
            $($known => {
                type $type = $element;
                Ok($body)
            })*
            other => Err(pyo3::exceptions::PyValueError::new_err(format!("there is no type {other}"))),
        }
    };
}

pub(crate) use with_type;
