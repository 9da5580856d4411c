//! Python's buffer protocol.
//!
//! Its functions have not changed since Python 3.3, but joined the stable ABI only in 3.11. So PyO3 leaves them
//! out of a module that also serves 3.10, and they are declared here.
#![allow(unsafe_code)]

use super::layout::{Axis, Export, Layout};
use pyo3::{exceptions::PyTypeError, ffi::PyObject, prelude::*, types::PyMemoryView};
use std::{
    ffi::{CStr, c_char, c_int, c_void},
    mem::MaybeUninit,
};
use tierce::binding::DType;

/// `Py_buffer`.
#[repr(C)]
pub struct View {
    address: *mut c_void,
    exporter: *mut PyObject,
    bytes: isize,
    item_size: isize,
    is_read_only: c_int,
    dimensions: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

/// `PyBUF_RECORDS_RO`, which asks for the format, the shape and the strides.
const RECORDS: c_int = 0x1c;

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut View, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut View);
}

pub fn is_offered(object: &Bound<PyAny>) -> bool {
    // SAFETY: the object is alive, and this thread is attached.
    unsafe { PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

/// An array's memory, which stays in place until this is dropped. Some exporters keep the view's address, so it
/// lives in a place that the caller has set aside.
pub struct Borrowed<'a>(&'a mut View, Python<'a>);

impl<'a> Borrowed<'a> {
    #[inline]
    pub fn new(object: &Bound<'a, PyAny>, place: &'a mut MaybeUninit<View>) -> PyResult<Self> {
        // SAFETY: the call fills the view unless it fails.
        unsafe {
            if PyObject_GetBuffer(object.as_ptr(), place.as_mut_ptr(), RECORDS) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            Ok(Self(place.assume_init_mut(), object.py()))
        }
    }

    fn format(&self) -> &[u8] {
        if self.0.format.is_null() {
            b"B"
        } else {
            // SAFETY: a format is a C string that lasts as long as its view.
            unsafe { CStr::from_ptr(self.0.format) }.to_bytes()
        }
    }

    pub fn dtype(&self) -> Option<DType> {
        element_type(self.format(), self.0.item_size)
    }

    pub fn address(&self) -> usize {
        self.0.address as usize
    }

    pub fn is_read_only(&self) -> bool {
        self.0.is_read_only != 0
    }

    pub fn layout(&self, dtype: DType) -> Layout {
        let View { shape, strides, dimensions, bytes, .. } = *self.0;
        if strides.is_null() || shape.is_null() {
            return Layout::Contiguous(bytes as usize / dtype.size());
        }
        // SAFETY: there is a length and a stride for each dimension.
        let axis = |index| unsafe {
            Axis { len: *shape.add(index) as usize, stride: *strides.add(index) }
        };
        Layout::of((0..dimensions as usize).map(axis), dtype)
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        let Self(view, _attached) = self;
        // SAFETY: the view has been filled, and is released only here.
        unsafe { PyBuffer_Release(*view) };
    }
}

/// The owner is a `memoryview`, which also keeps the array from being resized.
pub fn export(object: &Bound<PyAny>) -> PyResult<Export> {
    let owner = PyMemoryView::from(object)?.into_any();
    let mut place = MaybeUninit::uninit();
    let view = Borrowed::new(&owner, &mut place)?;
    let dtype = view.dtype().ok_or_else(|| {
        PyTypeError::new_err(format!(
            "the buffer format {:?}",
            String::from_utf8_lossy(view.format())
        ))
    })?;
    Ok(Export {
        dtype,
        address: view.address(),
        layout: view.layout(dtype),
        is_read_only: view.is_read_only(),
        stream: None,
        owner: owner.clone().unbind(),
    })
}

/// The format is in the notation of Python's `struct`.
fn element_type(format: &[u8], size: isize) -> Option<DType> {
    let ([code] | [b'@' | b'=' | b'<', code]) = format else { return None };
    Some(match (code, size) {
        (b'e', 2) => DType::F16,
        (b'f', 4) => DType::F32,
        (b'd', 8) => DType::F64,
        (b'b', 1) => DType::I8,
        (b'h', 2) => DType::I16,
        (b'i' | b'l', 4) => DType::I32,
        (b'l' | b'q' | b'n', 8) => DType::I64,
        (b'B' | b'c', 1) => DType::U8,
        (b'I' | b'L', 4) => DType::U32,
        (b'L' | b'Q' | b'N', 8) => DType::U64,
        (b'?', 1) => DType::Bool,
        _ => return None,
    })
}
