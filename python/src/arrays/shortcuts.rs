//! The common blocking calls on plain host arrays, for which building an `Op` in Python would take longer than the call.
#![allow(unsafe_code)]

use super::{buffer::Borrowed, layout::Layout};
use crate::{context::Context, group::Group};
use pyo3::{prelude::*, types::PyString};
use std::{mem::MaybeUninit, ops::Range, sync::Arc};
use tierce::{
    ReduceOp, Reduction,
    binding::{DType, Kind, overlap, run_on_host},
};

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

/// Each method returns whether it has made the call. Any other call, a wrong one too, goes the usual way.
#[pyclass(frozen, module = "tierce._native")]
pub struct Shortcuts {
    /// Without one, no call takes a shortcut.
    group: Option<Arc<Group>>,
    rank: usize,
}

#[pymethods]
impl Shortcuts {
    #[new]
    fn new(context: Option<&Context>, rank: usize) -> Self {
        Self { group: context.map(|context| context.0.clone()), rank }
    }

    fn all_reduce(&self, array: Any, op: Any) -> PyResult<bool> {
        self.run(array.py(), reduction(op).map(Kind::AllReduce), None, Some(array))
    }

    fn all_reduce_into(&self, input: Any, output: Any, op: Any) -> PyResult<bool> {
        self.run(input.py(), reduction(op).map(Kind::AllReduce), Some(input), Some(output))
    }

    fn broadcast(&self, array: Any, root: Any) -> PyResult<bool> {
        let root = root.extract().ok();
        let is_root = root == Some(self.rank);
        let kind = root.map(|root| Kind::Broadcast { root });
        self.run(array.py(), kind, is_root.then_some(array), (!is_root).then_some(array))
    }

    fn all_gather(&self, input: Any, output: Any) -> PyResult<bool> {
        self.run(input.py(), Some(Kind::AllGather), Some(input), Some(output))
    }

    fn reduce_scatter(&self, input: Any, output: Any, op: Any) -> PyResult<bool> {
        self.run(input.py(), reduction(op).map(Kind::ReduceScatter), Some(input), Some(output))
    }

    fn all_to_all(&self, input: Any, output: Any) -> PyResult<bool> {
        self.run(input.py(), Some(Kind::AllToAll), Some(input), Some(output))
    }

    fn send_recv(&self, input: Any, to: Any, output: Any, sender: Any) -> PyResult<bool> {
        let peers = to.extract().ok().zip(sender.extract().ok());
        let kind = peers.map(|(to, from)| Kind::SendRecv { to, from });
        self.run(input.py(), kind, Some(input), Some(output))
    }
}

impl Shortcuts {
    fn run(
        &self,
        py: Python,
        kind: Option<Kind>,
        input: Option<Any>,
        output: Option<Any>,
    ) -> PyResult<bool> {
        let (Some(group), Some(kind)) = (&self.group, kind) else { return Ok(false) };
        let [input_place, output_place] = &mut [MaybeUninit::uninit(), MaybeUninit::uninit()];
        let Ok(input) = input.map(|array| Borrowed::new(array, input_place)).transpose() else {
            return Ok(false);
        };
        let Ok(output) = output.map(|array| Borrowed::new(array, output_place)).transpose() else {
            return Ok(false);
        };
        if output.as_ref().is_some_and(Borrowed::is_read_only) {
            return Ok(false);
        }
        let (dtype, source, target) = match (input.as_ref().map(plain), output.as_ref().map(plain))
        {
            (Some(Some((dtype, source))), None) => (dtype, Some(source), None),
            (None, Some(Some((dtype, target)))) => (dtype, None, Some(target)),
            (Some(Some((dtype, source))), Some(Some((other, target))))
                if dtype == other && !overlap(&source, &target) =>
            {
                (dtype, Some(source), Some(target))
            }
            _ => return Ok(false),
        };
        // SAFETY: both views are held until the call has ended, and users leave an array alone during its call.
        group.detached(py, |context| unsafe {
            run_on_host(context, &kind, dtype, source, target)
        })?;
        Ok(true)
    }
}

/// Returns the type and the bytes of an array that is contiguous and aligned.
fn plain(view: &Borrowed) -> Option<(DType, Range<usize>)> {
    let dtype = view.dtype()?;
    let Layout::Contiguous(len) = view.layout(dtype) else { return None };
    let start = view.address();
    (start != 0 && start.is_multiple_of(dtype.size()))
        .then(|| (dtype, start..start + len * dtype.size()))
}

fn reduction(op: Any) -> Option<Reduction> {
    let op = match op.cast::<PyString>().ok()?.to_str().ok()? {
        "sum" => ReduceOp::Sum,
        "avg" => ReduceOp::Avg,
        "min" => ReduceOp::Min,
        "max" => ReduceOp::Max,
        _ => return None,
    };
    Some(op.into())
}
