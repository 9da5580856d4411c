//! Turns a Python object into memory that a call can use, or says why it cannot.
#![allow(unsafe_code)]

use super::{
    buffer, dlpack,
    layout::{Export, Layout},
};
use crate::request::{TYPES, element_type};
use pyo3::{
    exceptions::{PyException, PyTypeError, PyValueError},
    intern,
    prelude::*,
};
use std::ops::Range;
use tierce::{
    Stream,
    binding::{DType, RawBuffer},
};

/// Contiguous and aligned elements. Whoever makes a call on them keeps the owner until it has ended.
pub struct Array {
    pub dtype: DType,
    address: usize,
    len: usize,
    pub stream: Option<Stream>,
    pub owner: Py<PyAny>,
}

impl Array {
    /// One on the host that is strided or misaligned is copied.
    pub fn input(object: &Bound<PyAny>) -> PyResult<Self> {
        let export = export(object, "input")?;
        match usable_len(&export) {
            Ok(len) => Ok(Self::new(export, len)),
            Err(flaw) if export.stream.is_some() || export.address == 0 => {
                Err(PyValueError::new_err(format!("its input {flaw}")))
            }
            Err(_) => {
                let (copy, len) = export.gather(object.py())?;
                let address = copy.as_bytes().as_ptr() as usize;
                Ok(Self::new(Export { address, owner: copy.into_any().unbind(), ..export }, len))
            }
        }
    }

    pub fn output(object: &Bound<PyAny>) -> PyResult<Self> {
        let export = export(object, "output")?;
        let len = if export.is_read_only { Err("is read-only") } else { usable_len(&export) };
        let len = len.map_err(|flaw| PyValueError::new_err(format!("its output {flaw}")))?;
        Ok(Self::new(export, len))
    }

    fn new(Export { dtype, address, stream, owner, .. }: Export, len: usize) -> Self {
        Self { dtype, address, len, stream, owner }
    }

    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.len * self.dtype.size()
    }

    pub fn buffer(&self) -> RawBuffer {
        // SAFETY: see the type. As with any library, users leave an array alone during its call.
        unsafe { RawBuffer::new(self.dtype, self.address, self.len, self.stream.as_ref()) }
    }
}

/// Returns what is wrong with the array, unless a call can use it where it is.
fn usable_len(export: &Export) -> Result<usize, &'static str> {
    match export.layout {
        Layout::Strided(_) => Err("is strided: expected a C-contiguous array"),
        Layout::Contiguous(0) => Ok(0),
        Layout::Contiguous(_) if export.address == 0 => Err("has no memory"),
        Layout::Contiguous(_) if !export.address.is_multiple_of(export.dtype.size()) => {
            Err("is misaligned")
        }
        Layout::Contiguous(len) => Ok(len),
    }
}

fn export(object: &Bound<PyAny>, role: &str) -> PyResult<Export> {
    let by_buffer = buffer::is_offered(object).then(|| buffer::export(object));
    match by_buffer {
        Some(Ok(export)) => Ok(export),
        Some(Err(cause)) => export_otherwise(object, role, Some(cause)),
        None => export_otherwise(object, role, None),
    }
}

/// `cause` is why the buffer protocol has failed, if the object has that.
#[cold]
fn export_otherwise(
    object: &Bound<PyAny>,
    role: &str,
    mut cause: Option<PyErr>,
) -> PyResult<Export> {
    let py = object.py();
    if dlpack::is_offered(object)? {
        match dlpack::export(object) {
            Err(error) if error.is_instance_of::<PyException>(py) => cause = Some(error),
            exported => return exported,
        }
    }
    let Some(cause) = cause else {
        let class = object.get_type().name()?;
        let problem = format!(
            "its {role} is a {class}: expected an array, with the buffer protocol or DLPack"
        );
        return Err(PyTypeError::new_err(problem));
    };

    let dtype = object.getattr_opt(intern!(py, "dtype"))?.map(|dtype| dtype.to_string());
    match dtype.as_deref().map(|name| name.trim_start_matches("torch.")) {
        // NumPy has this type from ml_dtypes, and exports it by neither protocol.
        Some("bfloat16") if object.hasattr(intern!(py, "__array_interface__"))? => {
            let bits = buffer::export(&object.call_method1(intern!(py, "view"), ("int16",))?)?;
            Ok(Export { dtype: DType::Bf16, ..bits })
        }
        Some(name) if element_type(name).is_err() => Err(unknown_type(role, name)),
        None if cause.is_instance_of::<PyTypeError>(py) => {
            Err(unknown_type(role, &cause.value(py).to_string()))
        }
        _ => Err(PyValueError::new_err(format!("its {role} cannot be used: {}", cause.value(py)))),
    }
}

fn unknown_type(role: &str, name: &str) -> PyErr {
    let known = TYPES.map(|known| known.0).join(", ");
    PyTypeError::new_err(format!(
        "its {role} has an unsupported type, {name}: expected one of {known}"
    ))
}
