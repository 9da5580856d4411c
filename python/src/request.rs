//! What Python can ask of a context, by PyTorch's names for operations and types.

use pyo3::{exceptions::PyValueError, prelude::*};
use tierce::{
    ReduceOp, Reduction, Wire,
    binding::{Collective, DType, Kind},
};

/// A call, less its input and output.
#[pyclass(frozen, module = "tierce._native")]
pub struct Request(pub Kind<'static>);

#[pymethods]
impl Request {
    #[staticmethod]
    fn barrier() -> Self {
        Self(Kind::Barrier)
    }

    #[staticmethod]
    #[pyo3(signature = (op, wire=None))]
    fn all_reduce(op: &str, wire: Option<&str>) -> PyResult<Self> {
        Ok(Self(Kind::AllReduce(reduction(op, wire)?)))
    }

    #[staticmethod]
    fn average() -> Self {
        Self(Kind::Average)
    }

    #[staticmethod]
    fn broadcast(root: usize) -> Self {
        Self(Kind::Broadcast { root })
    }

    #[staticmethod]
    #[pyo3(signature = (op, root, wire=None))]
    fn reduce(op: &str, root: usize, wire: Option<&str>) -> PyResult<Self> {
        Ok(Self(Kind::Reduce { reduction: reduction(op, wire)?, root }))
    }

    #[staticmethod]
    fn all_gather() -> Self {
        Self(Kind::AllGather)
    }

    #[staticmethod]
    fn all_gather_varying(counts: Vec<usize>) -> Self {
        Self(Kind::AllGatherVarying { counts: counts.into() })
    }

    #[staticmethod]
    #[pyo3(signature = (op, wire=None))]
    fn reduce_scatter(op: &str, wire: Option<&str>) -> PyResult<Self> {
        Ok(Self(Kind::ReduceScatter(reduction(op, wire)?)))
    }

    #[staticmethod]
    fn all_to_all(sent: Vec<usize>, expected: Vec<usize>) -> Self {
        Self(Kind::AllToAllVarying { sent: sent.into(), expected: expected.into() })
    }

    #[staticmethod]
    fn all_to_all_equal() -> Self {
        Self(Kind::AllToAll)
    }

    #[staticmethod]
    fn gather(root: usize) -> Self {
        Self(Kind::Gather { root })
    }

    #[staticmethod]
    fn scatter(root: usize) -> Self {
        Self(Kind::Scatter { root })
    }

    /// `name` is that of the library's call that the refused one would have made.
    #[staticmethod]
    fn refused(name: &str) -> PyResult<Self> {
        let collective = Collective::named(name).ok_or_else(|| unknown("collective", name))?;
        Ok(Self(Kind::Refused(collective)))
    }

    #[staticmethod]
    fn send(to: usize, tag: u64) -> Self {
        Self(Kind::Send { to, tag })
    }

    #[staticmethod]
    fn recv(sender: Option<usize>, tag: u64) -> Self {
        Self(Kind::Recv { from: sender, tag })
    }

    #[staticmethod]
    fn send_recv(to: usize, sender: usize) -> Self {
        Self(Kind::SendRecv { to, from: sender })
    }
}

fn unknown(what: &str, name: &str) -> PyErr {
    PyValueError::new_err(format!("there is no {what} {name}"))
}

fn reduction(name: &str, wire: Option<&str>) -> PyResult<Reduction> {
    let op = match name {
        "SUM" => ReduceOp::Sum,
        "AVG" => ReduceOp::Avg,
        "PRODUCT" => ReduceOp::Prod,
        "MIN" => ReduceOp::Min,
        "MAX" => ReduceOp::Max,
        "BAND" => ReduceOp::BitAnd,
        "BOR" => ReduceOp::BitOr,
        "BXOR" => ReduceOp::BitXor,
        _ => return Err(unknown("operation", name)),
    };
    Ok(match wire {
        Some(wire) => op.over(wire_format(wire)?),
        None => op.into(),
    })
}

pub fn wire_format(name: &str) -> PyResult<Wire> {
    let mut wires = [Wire::Exact, Wire::Bf16, Wire::Int8, Wire::Int8All].into_iter();
    wires.find(|wire| wire.to_string() == name).ok_or_else(|| unknown("wire format", name))
}

pub const TYPES: [(&str, DType); 12] = [
    ("float32", DType::F32),
    ("float64", DType::F64),
    ("float16", DType::F16),
    ("bfloat16", DType::Bf16),
    ("int8", DType::I8),
    ("int16", DType::I16),
    ("int32", DType::I32),
    ("int64", DType::I64),
    ("uint8", DType::U8),
    ("uint32", DType::U32),
    ("uint64", DType::U64),
    ("bool", DType::Bool),
];

pub fn name_of(dtype: DType) -> &'static str {
    TYPES.iter().find(|known| known.1 == dtype).map_or("", |known| known.0)
}

pub fn element_type(name: &str) -> PyResult<DType> {
    let known = TYPES.iter().find(|known| known.0 == name);
    known.map(|known| known.1).ok_or_else(|| unknown("type", name))
}
