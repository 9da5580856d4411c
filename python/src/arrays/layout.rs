//! Where an array's elements lie, as the buffer protocol and DLPack both tell it.
#![allow(unsafe_code)]

use pyo3::{prelude::*, types::PyBytes};
use std::ptr;
use tierce::{Stream, binding::DType};

/// An array's memory, which stays in place for as long as `owner` lives.
pub struct Export {
    pub dtype: DType,
    pub address: usize,
    pub layout: Layout,
    pub is_read_only: bool,
    /// For an array on a GPU, a stream that comes after the work on it.
    pub stream: Option<Stream>,
    pub owner: Py<PyAny>,
}

pub enum Layout {
    /// So many elements, in C's order with no gaps.
    Contiguous(usize),
    Strided(Vec<Axis>),
}

#[derive(Clone, Copy)]
pub struct Axis {
    pub len: usize,
    /// In bytes.
    pub stride: isize,
}

impl Layout {
    /// `axes` go from the outermost to the innermost.
    pub fn of(axes: impl DoubleEndedIterator<Item = Axis> + Clone, dtype: DType) -> Self {
        let mut len = 1usize;
        let mut has_gaps = false;
        for axis in axes.clone().rev() {
            has_gaps |= axis.len > 1 && axis.stride as usize != len.saturating_mul(dtype.size());
            len = len.saturating_mul(axis.len);
        }
        if has_gaps && len > 0 { Self::Strided(axes.collect()) } else { Self::Contiguous(len) }
    }
}

impl Export {
    /// Copies an array on the host, in C's order. Returns the copy, and its length in elements.
    pub fn gather<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyBytes>, usize)> {
        assert!(self.stream.is_none());
        let size = self.dtype.size();
        let axes = match self.layout {
            Layout::Contiguous(len) => &[Axis { len, stride: size as isize }][..],
            Layout::Strided(ref axes) => axes,
        };
        let len = axes.iter().fold(1usize, |len, axis| len.saturating_mul(axis.len));
        let bytes = len.saturating_mul(size).min(isize::MAX as usize);
        let copy = PyBytes::new_with(py, bytes, |target| {
            // SAFETY: the exporter says that its elements lie there, and `owner` keeps them.
            unsafe { gather(target, self.address as *const u8, axes) };
            Ok(())
        })?;
        Ok((copy, len))
    }
}

/// # Safety
/// Every element that `axes` reach from `source` must be readable, and `target` must be as large as they all are.
unsafe fn gather(target: &mut [u8], source: *const u8, axes: &[Axis]) {
    match axes {
        [Axis { len, stride }, inner @ ..] if !target.is_empty() => {
            let part_bytes = target.len() / len;
            if inner.is_empty() && *stride as usize == part_bytes {
                // SAFETY: the caller's promise, for a row with no gaps.
                return unsafe { gather(target, source, inner) };
            }
            for (index, part) in target.chunks_mut(part_bytes).enumerate() {
                // SAFETY: the caller's promise, for one part.
                unsafe { gather(part, source.wrapping_offset(index as isize * stride), inner) };
            }
        }
        // SAFETY: the caller's promise.
        _ => unsafe { ptr::copy_nonoverlapping(source, target.as_mut_ptr(), target.len()) },
    }
}
