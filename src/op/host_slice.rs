//! A host buffer over foreign memory.
#![allow(unsafe_code)]

use crate::element::Element;
use std::{
    any::Any,
    fmt,
    ops::{Deref, DerefMut},
    ptr::NonNull,
};

/// Elements that something else owns, such as a PyTorch tensor. A started call can hold them.
pub struct HostSlice<T> {
    elements: NonNull<[T]>,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: it stands for a `&mut [T]`.
unsafe impl<T: Element> Send for HostSlice<T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for HostSlice<T> {}

impl<T: Element> HostSlice<T> {
    /// Borrows `len` elements at `address`, which may be null if there are none.
    ///
    /// # Safety
    /// For as long as `owner` lives, they must be valid and aligned. Nothing may write them while
    /// this slice is read, or touch them while it is written.
    pub unsafe fn from_raw_parts(
        address: *mut T,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        let start = NonNull::new(address).filter(|_| len > 0).unwrap_or(NonNull::dangling());
        Self { elements: NonNull::slice_from_raw_parts(start, len), _owner: Box::new(owner) }
    }
}

impl<T> Deref for HostSlice<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the promise made to `from_raw_parts`.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> DerefMut for HostSlice<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above.
        unsafe { self.elements.as_mut() }
    }
}

impl<T: fmt::Debug> fmt::Debug for HostSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
