//! What a call can take as its data.

use crate::element::Element;

/// Data that a call reads: a slice, a `Vec`, a boxed slice or an array. This trait is sealed.
pub trait Buffer<T: Element>: Readable<T> {}

/// Data that a call writes: a slice, a `Vec`, a boxed slice or an array. This trait is sealed.
pub trait BufferMut<T: Element>: Buffer<T> + Writable<T> {}

/// Seals [`Buffer`].
pub trait Readable<T> {
    fn elements(&self) -> &[T];
}

/// Seals [`BufferMut`].
pub trait Writable<T> {
    fn elements_mut(&mut self) -> &mut [T];
}

macro_rules! host_buffers {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Element, $($generics)*> Buffer<T> for $type {}

        impl<T: Element, $($generics)*> BufferMut<T> for $type {}

        impl<T, $($generics)*> Readable<T> for $type {
            fn elements(&self) -> &[T] {
                self
            }
        }

        impl<T, $($generics)*> Writable<T> for $type {
            fn elements_mut(&mut self) -> &mut [T] {
                self
            }
        }
    )*};
}

host_buffers!([] [T], [] Vec<T>, [] Box<[T]>, [] &mut [T], [const N: usize] [T; N]);
