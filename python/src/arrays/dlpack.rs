//! DLPack, through which arrays on GPUs come, and those of types that the buffer protocol lacks.
//!
//! The capsule is never marked as used, so it owns the tensor, and its destructor frees that.
#![allow(unsafe_code)]

use super::layout::{Axis, Export, Layout};
use crate::errors::Front;
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    ffi::{PyCapsule_GetPointer, PyCapsule_IsValid},
    intern,
    prelude::*,
    types::PyDict,
};
use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::{CStr, c_void},
    sync::{Mutex, PoisonError},
};
use tierce::{
    Stream,
    binding::{DType, shared_device},
};

/// Values of `DLDeviceType`.
const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

const MAJOR_VERSION: u32 = 1;
const IS_READ_ONLY: u64 = 1;
/// Writing to such a copy would not change the array.
const IS_COPIED: u64 = 2;

/// `DLTensor`, with which a capsule from before version 1 begins.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements, or null for C's order.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

pub fn is_offered(object: &Bound<PyAny>) -> PyResult<bool> {
    object.hasattr(intern!(object.py(), "__dlpack__"))
}

pub fn export(object: &Bound<PyAny>) -> PyResult<Export> {
    let py = object.py();
    if is_negated_lazily(object)? {
        return Err(PyValueError::new_err("it is a negated view: pass its resolve_neg()"));
    }
    let stream = match object.call_method0(intern!(py, "__dlpack_device__"))?.extract()? {
        (CPU | CUDA_HOST, _) => None,
        (CUDA | CUDA_MANAGED, ordinal) => {
            let stream = py.detach(|| stream_on(ordinal));
            Some(stream.map_err(|error| Front::Arrays.exception(py, &error, &[]))?)
        }
        (other, _) => {
            return Err(PyValueError::new_err(format!(
                "it is on a device of DLPack's type {other}, which is neither a CPU nor CUDA"
            )));
        }
    };
    let capsule = capsule_of(object, stream.as_ref())?;
    let (tensor, flags) = open(&capsule)?;
    let dtype = element_type(tensor).ok_or_else(|| {
        PyTypeError::new_err(format!("DLPack's type {} of {} bits", tensor.type_code, tensor.bits))
    })?;
    let dimensions = 0..tensor.dimensions.max(0) as usize;
    // SAFETY: a tensor has a length for each dimension.
    let len = |index| unsafe { *tensor.shape.add(index) } as usize;
    let layout = if tensor.strides.is_null() {
        Layout::Contiguous(dimensions.map(len).product())
    } else {
        // SAFETY: it has as many strides, if any.
        let stride = |index| unsafe { *tensor.strides.add(index) } as isize * dtype.size() as isize;
        Layout::of(dimensions.map(|index| Axis { len: len(index), stride: stride(index) }), dtype)
    };
    let address = tensor.data as usize + tensor.byte_offset as usize;
    let is_read_only = flags & (IS_READ_ONLY | IS_COPIED) != 0 || is_of_jax(object)?;
    Ok(Export { dtype, address, layout, is_read_only, stream, owner: capsule.unbind() })
}

/// PyTorch keeps the sign of such a view apart from its memory, and DLPack has no place for it.
fn is_negated_lazily(object: &Bound<PyAny>) -> PyResult<bool> {
    let is_neg = object.getattr_opt(intern!(object.py(), "is_neg"))?;
    is_neg.map_or(Ok(false), |is_neg| is_neg.call0()?.is_truthy())
}

/// JAX's arrays must never change, but its capsules are of the kind that has no flags to say so.
fn is_of_jax(object: &Bound<PyAny>) -> PyResult<bool> {
    let module = object.get_type().module()?;
    Ok(matches!(module.to_str()?.split('.').next(), Some("jax" | "jaxlib")))
}

/// The exporter makes this stream wait for its own work, and calls then wait for this stream.
fn stream_on(ordinal: usize) -> tierce::Result<Stream> {
    static STREAMS: Mutex<BTreeMap<usize, Stream>> = Mutex::new(BTreeMap::new());
    match STREAMS.lock().unwrap_or_else(PoisonError::into_inner).entry(ordinal) {
        Entry::Occupied(known) => Ok(known.get().clone()),
        Entry::Vacant(place) => Ok(place.insert(Stream::new(&shared_device(ordinal)?)?).clone()),
    }
}

fn capsule_of<'py>(
    object: &Bound<'py, PyAny>,
    stream: Option<&Stream>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    let options = PyDict::new(py);
    if let Some(stream) = stream {
        options.set_item(intern!(py, "stream"), stream.as_raw() as usize)?;
    }
    let version = intern!(py, "max_version");
    options.set_item(version, (MAJOR_VERSION, 0))?;
    let ask = || object.call_method(intern!(py, "__dlpack__"), (), Some(&options));
    match ask() {
        // The standard has consumers ask again without it, for exporters from before version 1.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item(version).and_then(|()| ask())
        }
        capsule => capsule,
    }
}

/// Returns the tensor and its flags.
fn open<'a>(capsule: &'a Bound<PyAny>) -> PyResult<(&'a Tensor, u64)> {
    // SAFETY: the first function takes any object.
    let pointer = |name: &CStr| unsafe {
        let is_valid = PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0;
        is_valid.then(|| PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
    };
    // SAFETY: a capsule's name gives the type that it holds, and every version begins with its number.
    unsafe {
        if let Some(tensor) = pointer(c"dltensor") {
            return Ok((&*tensor.cast(), 0));
        }
        match pointer(c"dltensor_versioned") {
            Some(versioned) if *versioned.cast::<u32>() == MAJOR_VERSION => {
                let Versioned { tensor, flags, .. } = &*versioned.cast();
                Ok((tensor, *flags))
            }
            _ => Err(PyValueError::new_err("its __dlpack__ gave no capsule of DLPack 0 or 1")),
        }
    }
}

fn element_type(tensor: &Tensor) -> Option<DType> {
    const INT: u8 = 0;
    const UINT: u8 = 1;
    const FLOAT: u8 = 2;
    const BFLOAT: u8 = 4;
    const BOOL: u8 = 6;
    let dtype = match (tensor.type_code, tensor.bits) {
        (FLOAT, 16) => DType::F16,
        (BFLOAT, 16) => DType::Bf16,
        (FLOAT, 32) => DType::F32,
        (FLOAT, 64) => DType::F64,
        (INT, 8) => DType::I8,
        (INT, 16) => DType::I16,
        (INT, 32) => DType::I32,
        (INT, 64) => DType::I64,
        (UINT, 8) => DType::U8,
        (UINT, 32) => DType::U32,
        (UINT, 64) => DType::U64,
        (BOOL, 8) => DType::Bool,
        _ => return None,
    };
    (tensor.lanes == 1).then_some(dtype)
}
