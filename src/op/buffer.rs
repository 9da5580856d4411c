//! What a call can take as its data.

use super::HostSlice;
use crate::{
    cuda::{DeviceSlice, Region},
    element::{Bytes, DType, Element},
    error::Result,
};
use bytemuck::TransparentWrapper;
use std::{marker::PhantomData, sync::Arc};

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
#[derive(Clone, Copy)]
pub struct Operand<'a, H> {
    pub(crate) dtype: DType,
    pub(crate) bytes: usize,
    /// Empty for a device buffer.
    pub(crate) host: H,
    pub(crate) device: Option<&'a Region>,
}

pub(crate) type Input<'a> = Operand<'a, &'a [u8]>;
pub(crate) type Output<'a> = Operand<'a, Bytes<'a>>;

impl<H> Operand<'_, H> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.bytes / self.dtype.size()
    }
}

impl Output<'_> {
    #[inline]
    pub(crate) fn as_input(&self) -> Input<'_> {
        Operand { dtype: self.dtype, bytes: self.bytes, host: self.host.0, device: self.device }
    }
}

/// Buffers of one type, which a call treats as one.
pub(crate) trait BufferList {
    fn dtype(&self) -> DType;
    fn count(&self) -> usize;
    fn input(&self, index: usize) -> Input<'_>;
    fn output(&mut self, index: usize) -> Output<'_>;
}

/// Gives a slice or a `Vec` of buffers its element type.
#[derive(TransparentWrapper)]
#[transparent(L)]
#[repr(transparent)]
pub(crate) struct Typed<T, B, L>(L, PhantomData<fn(T, B)>);

impl<T, B, L: AsRef<[B]>> Typed<T, B, L> {
    pub(crate) fn of(list: &mut L) -> &mut Self {
        Self::wrap_mut(list)
    }
}

impl<T: Element, B: BufferMut<T>, L: AsRef<[B]> + AsMut<[B]>> BufferList for Typed<T, B, L> {
    fn dtype(&self) -> DType {
        T::DTYPE
    }

    fn count(&self) -> usize {
        self.0.as_ref().len()
    }

    fn input(&self, index: usize) -> Input<'_> {
        self.0.as_ref()[index].input()
    }

    fn output(&mut self, index: usize) -> Output<'_> {
        self.0.as_mut()[index].output()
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
        Operand { dtype: T::DTYPE, bytes: self.region.bytes, host: &[], device: Some(&self.region) }
    }
}

impl<T: Element> Writable<T> for DeviceSlice<T> {
    fn output(&mut self) -> Output<'_> {
        let bytes = self.region.bytes;
        let host = Bytes::new::<T>(&mut []);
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

like_a_slice!([] Vec<T>, [] Box<[T]>, [] HostSlice<T>, [const N: usize] [T; N]);
