//! Checks the pointers and numbers that C passes.

use crate::status::{Outcome, refused};
use std::{ffi::c_int, slice, time::Duration};

/// # Safety
/// A pointer that is not null must be valid for `'a`.
#[inline]
pub(crate) unsafe fn borrowed<'a, T>(name: &str, pointer: *const T) -> Outcome<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.map_or_else(|| refused(format_args!("a null {name}")), Ok)
}

/// Gives the place for a result its `initial` value, which stays if the call fails.
///
/// # Safety
/// A pointer that is not null must be writable for `'a`.
pub(crate) unsafe fn result_place<'a, T>(pointer: *mut T, initial: T) -> Outcome<&'a mut T> {
    if pointer.is_null() {
        return refused("a null pointer for its result");
    }
    // SAFETY: the caller's promise.
    unsafe {
        pointer.write(initial);
        Ok(&mut *pointer)
    }
}

/// # Safety
/// A pointer that is not null must be valid for `len` values, for `'a`.
pub(crate) unsafe fn list<'a, T>(name: &str, pointer: *const T, len: usize) -> Outcome<&'a [T]> {
    check_array(name, pointer as usize, len, size_of::<T>())?;
    // SAFETY: the caller's promise, and the check above.
    Ok(if len == 0 { &[] } else { unsafe { slice::from_raw_parts(pointer, len) } })
}

/// Returns the bytes in `count` values of `size` bytes, which is a power of two.
#[inline]
pub(crate) fn check_array(name: &str, address: usize, count: usize, size: usize) -> Outcome<usize> {
    /// No process has a larger address space, so this catches a count that was negative.
    const MOST_BYTES: usize = 1 << 47;
    let bytes = count.saturating_mul(size);
    match bytes {
        0 => Ok(0),
        _ if address == 0 => refused(format_args!("a null {name}")),
        _ if bytes > MOST_BYTES || address.checked_add(bytes).is_none() => {
            refused(format_args!("{count} elements in its {name}, which no memory can hold"))
        }
        _ if address & (size - 1) != 0 => refused(format_args!(
            "a misaligned {name}: expected an address that is a multiple of {size}"
        )),
        _ => Ok(bytes),
    }
}

/// The library refuses a rank that is too large.
#[inline]
pub(crate) fn rank(name: &str, rank: c_int) -> Outcome<usize> {
    usize::try_from(rank)
        .or_else(|_| refused(format_args!("{name} {rank}: expected a rank from 0 up")))
}

pub(crate) fn duration(seconds: f64) -> Outcome<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        return refused(format_args!("{seconds} seconds: expected a number from 0 up"));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}
