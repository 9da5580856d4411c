//! Keeps a program's floating-point mode out of the library's arithmetic.
//!
//! XLA, `-ffast-math` and `torch.set_flush_denormal` have a thread flush subnormals to zero, and the threads that
//! it starts inherit that. Its rank would then get other bits than the rest.
#![allow(unsafe_code)]

/// The thread has IEEE 754's default mode until this is dropped.
pub(super) struct DefaultMode {
    earlier: u64,
}

impl DefaultMode {
    #[inline(always)]
    pub fn enter() -> Self {
        let earlier = register::read();
        if earlier & register::DEVIATIONS != 0 {
            register::write(earlier & !register::DEVIATIONS);
        }
        Self { earlier }
    }
}

impl Drop for DefaultMode {
    #[inline(always)]
    fn drop(&mut self) {
        if self.earlier & register::DEVIATIONS != 0 {
            register::write(self.earlier);
        }
    }
}

/// MXCSR. The compiler takes each `asm!` to touch memory, so it moves no loop's loads or stores past one.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// Flush-to-zero, the rounding mode, and denormals-are-zero.
    pub const DEVIATIONS: u64 = 1 << 15 | 3 << 13 | 1 << 6;

    #[inline(always)]
    pub fn read() -> u64 {
        let mut value = 0u32;
        // SAFETY: it writes four bytes.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut value, options(nostack, preserves_flags)) };
        value.into()
    }

    #[inline(always)]
    pub fn write(value: u64) {
        // SAFETY: the value is one that the thread has had, or that with the mode which Rust assumes.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &(value as u32), options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// Default NaNs, flush-to-zero, the rounding mode, and flush-to-zero for halves.
    pub const DEVIATIONS: u64 = 1 << 25 | 1 << 24 | 3 << 22 | 1 << 19;

    #[inline(always)]
    pub fn read() -> u64 {
        let value;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value
    }

    #[inline(always)]
    pub fn write(value: u64) {
        // SAFETY: the value is one that the thread has had, or that with the mode which Rust assumes.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack)) };
    }
}

/// Other processors keep the program's mode.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const DEVIATIONS: u64 = 0;

    pub fn read() -> u64 {
        0
    }

    pub fn write(_: u64) {}
}

#[cfg(test)]
mod tests {
    use super::register::{DEVIATIONS, read, write};
    use crate::element::{DType, Reduce, ReduceOp, Reducer};

    #[test]
    fn a_sum_keeps_its_subnormals_and_the_thread_keeps_its_mode() {
        let reducer = Reducer::new(DType::F32, ReduceOp::Sum, 2).unwrap();
        let mut own = 3u32.to_le_bytes();
        let usual = read();
        write(usual | DEVIATIONS);
        reducer.merge(&mut own, 1, &4u32.to_le_bytes(), 1);
        let afterwards = read();
        write(usual);
        assert_eq!(u32::from_le_bytes(own), 7);
        assert_ne!(afterwards & DEVIATIONS, 0);
    }
}
