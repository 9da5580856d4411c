//! A call on arrays that have been checked.

use super::array::Array;
use crate::request::{Request, name_of};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    types::PyTuple,
};
use tierce::binding::{Kind, RawOp, have_overlap, overlap};

#[pyclass(frozen, module = "tierce._native")]
pub struct Op {
    kind: Kind<'static>,
    input: Option<Array>,
    output: Option<Array>,
    list: Vec<Array>,
}

#[pymethods]
impl Op {
    /// A call has at most one input. Only an average has several outputs.
    #[new]
    fn new(request: &Request, inputs: &Bound<PyTuple>, outputs: &Bound<PyTuple>) -> PyResult<Self> {
        let kind = request.0.clone();
        let input = inputs.iter().next().map(|input| Array::input(&input)).transpose()?;
        let mut outputs = outputs.iter().map(|output| Array::output(&output));
        let op = if matches!(kind, Kind::Average) {
            Self { kind, input, output: None, list: outputs.collect::<PyResult<_>>()? }
        } else {
            Self { kind, input, output: outputs.next().transpose()?, list: Vec::new() }
        };
        op.check().map(|()| op)
    }
}

impl Op {
    fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.input.iter().chain(&self.output).chain(&self.list)
    }

    fn check(&self) -> PyResult<()> {
        let mut types = self.arrays().map(|array| array.dtype);
        if let Some(first) = types.next()
            && let Some(other) = types.find(|&dtype| dtype != first)
        {
            let problem = format!(
                "its arrays are of {} and of {}: expected one type",
                name_of(first),
                name_of(other)
            );
            return Err(PyTypeError::new_err(problem));
        }
        if let (Some(input), Some(output)) = (&self.input, &self.output)
            && overlap(&input.addresses(), &output.addresses())
        {
            return Err(PyValueError::new_err("its input overlaps its output"));
        }
        if self.list.len() > 1 && have_overlap(self.list.iter().map(Array::addresses)) {
            return Err(PyValueError::new_err("its arrays overlap"));
        }
        Ok(())
    }

    /// The caller keeps this, or its owners, until the call has ended.
    pub fn raw(&self) -> RawOp {
        RawOp {
            kind: self.kind.clone(),
            input: self.input.as_ref().map(Array::buffer),
            output: self.output.as_ref().map(Array::buffer),
            list: self.list.iter().map(Array::buffer).collect(),
            timeout: None,
        }
    }

    pub fn owners(&self, py: Python) -> Vec<Py<PyAny>> {
        self.arrays().map(|array| array.owner.clone_ref(py)).collect()
    }

    pub fn is_on_gpu(&self) -> bool {
        self.arrays().any(|array| array.stream.is_some())
    }
}
