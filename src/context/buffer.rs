//! What a call can take as its data.

use crate::{
    cuda::{DeviceSlice, Region, Span},
    element::{Bytes, DType, Element},
    error::Result,
};
use std::sync::Arc;

/// Data that a call reads: a slice, a `Vec`, a boxed or `Arc` slice, an array, a [`DeviceSlice`],
/// a [`HostSlice`](crate::HostSlice), or a reference to one. This trait is sealed.
pub trait Buffer<T: Element>: Readable<T> {
    /// The number of elements.
    fn element_count(&self) -> usize {
        self.input().len()
    }
}

/// Data that a call writes: any [`Buffer`] that is not shared. This trait is sealed.
pub trait BufferMut<T: Element>: Buffer<T> + Writable<T> {
    /// Sets every element to zero. On a device, that is queued on the buffer's stream.
    ///
    /// # Errors
    /// If the driver fails.
    fn fill_zeros(&mut self) -> Result<()> {
        let output = self.output();
        output.host.0.fill(0);
        output.device.map_or(Ok(()), Region::zero)
    }
}

impl<T: Element, B: Readable<T> + ?Sized> Buffer<T> for B {}

impl<T: Element, B: Writable<T> + ?Sized> BufferMut<T> for B {}

/// Seals [`Buffer`].
pub trait Readable<T> {
    fn input(&self) -> Input<'_>;
}

/// Seals [`BufferMut`].
pub trait Writable<T>: Readable<T> {
    fn output(&mut self) -> Output<'_>;
}

/// A buffer of any type, on the host as `H` or on a device.
pub struct Operand<'a, H> {
    pub(super) dtype: DType,
    pub(super) bytes: usize,
    /// Empty for a device buffer.
    pub(super) host: H,
    pub(super) device: Option<&'a Region>,
}

pub(super) type Input<'a> = Operand<'a, &'a [u8]>;
pub(super) type Output<'a> = Operand<'a, Bytes<'a>>;

impl<H> Operand<'_, H> {
    pub(super) fn len(&self) -> usize {
        self.bytes / self.dtype.size()
    }

    pub(super) fn span(&self) -> Span {
        self.device.map(|region| region.span).unwrap_or_default()
    }
}

impl Input<'_> {
    /// For a call that has no use for one.
    pub(super) const NONE: Self = Self { dtype: DType::U8, bytes: 0, host: &[], device: None };

    /// Notes how far a device buffer's stream has come, for a call that runs later.
    pub(super) fn mark(&self) {
        self.device.into_iter().for_each(Region::mark);
    }

    /// A mark is for one call only, even if that call never looked at it.
    pub(super) fn unmark(&self) {
        self.device.and_then(Region::take_mark);
    }
}

impl<'a> Output<'a> {
    pub(super) fn none() -> Self {
        <[u8]>::output(&mut [])
    }

    pub(super) fn as_input(&self) -> Input<'_> {
        Operand { dtype: self.dtype, bytes: self.bytes, host: self.host.0, device: self.device }
    }
}

impl<T: Element> Readable<T> for [T] {
    #[inline]
    fn input(&self) -> Input<'_> {
        let host = bytemuck::cast_slice(self);
        Operand { dtype: T::DTYPE, bytes: size_of_val(self), host, device: None }
    }
}

impl<T: Element> Writable<T> for [T] {
    #[inline]
    fn output(&mut self) -> Output<'_> {
        Operand { dtype: T::DTYPE, bytes: size_of_val(self), host: Bytes::new(self), device: None }
    }
}

impl<T: Element> Readable<T> for DeviceSlice<T> {
    fn input(&self) -> Input<'_> {
        Operand {
            dtype: T::DTYPE,
            bytes: self.region.span.bytes,
            host: &[],
            device: Some(&self.region),
        }
    }
}

impl<T: Element> Writable<T> for DeviceSlice<T> {
    fn output(&mut self) -> Output<'_> {
        let (bytes, host) = (self.region.span.bytes, Bytes::new::<T>(&mut []));
        Operand { dtype: T::DTYPE, bytes, host, device: Some(&self.region) }
    }
}

impl<T, B: Readable<T> + ?Sized> Readable<T> for &B {
    fn input(&self) -> Input<'_> {
        B::input(self)
    }
}

impl<T, B: Readable<T> + ?Sized> Readable<T> for &mut B {
    fn input(&self) -> Input<'_> {
        B::input(self)
    }
}

impl<T, B: Writable<T> + ?Sized> Writable<T> for &mut B {
    fn output(&mut self) -> Output<'_> {
        B::output(self)
    }
}

impl<T: Element> Readable<T> for Arc<[T]> {
    fn input(&self) -> Input<'_> {
        <[T]>::input(self)
    }
}

macro_rules! like_a_slice {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Element, $($generics)*> Readable<T> for $type {
            fn input(&self) -> Input<'_> {
                <[T]>::input(self)
            }
        }

        impl<T: Element, $($generics)*> Writable<T> for $type {
            fn output(&mut self) -> Output<'_> {
                <[T]>::output(self)
            }
        }
    )*};
}

like_a_slice!([] Vec<T>, [] Box<[T]>, [] super::HostSlice<T>, [const N: usize] [T; N]);
