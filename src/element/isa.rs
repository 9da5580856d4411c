//! Chooses a vector instruction set at run time, so that a default build uses all of the CPU.
#![allow(unsafe_code)]

use super::float_mode::DefaultMode;
use half::f16;
use std::sync::LazyLock;

/// An instruction set that this CPU is known to have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Isa(Level);

#[derive(Clone, Copy, Debug)]
enum Level {
    /// What the target always has: SSE2 on x86-64, NEON on AArch64.
    Plain,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    pub(super) const PLAIN: Self = Self(Level::Plain);

    #[inline]
    pub(super) fn best() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| Isa::available().pop().unwrap_or(Isa::PLAIN));
        *BEST
    }

    /// From the narrowest to the widest.
    pub(super) fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        {
            use std::is_x86_feature_detected as has;
            if has!("avx2") && has!("f16c") {
                let wide = has!("avx512f") && has!("avx512bw") && has!("avx512dq");
                let wide = (wide && has!("avx512vl")).then_some(Self(Level::Avx512));
                return [Self::PLAIN, Self(Level::Avx2)].into_iter().chain(wide).collect();
            }
        }
        vec![Self::PLAIN]
    }

    /// Compiles `body`, which must be inlined, once for each instruction set, and runs this one.
    #[inline(always)]
    pub(super) fn run(self, body: impl FnOnce()) {
        let _mode = DefaultMode::enter();
        match self.0 {
            Level::Plain => body(),
            // SAFETY: only `available` makes this level, having detected its features.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { x86::avx2(body) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { x86::avx512(body) },
        }
    }

    /// Compilers do not vectorise conversions of `f16`, so these two name the instruction.
    #[inline(always)]
    pub(super) fn widen_f16(self, halves: [f16; 8]) -> [f32; 8] {
        match self.0 {
            Level::Plain => halves.map(f16::to_f32),
            // SAFETY: both other levels include F16C.
            #[cfg(target_arch = "x86_64")]
            _ => bytemuck::cast(unsafe { x86::_mm256_cvtph_ps(bytemuck::cast(halves)) }),
        }
    }

    #[inline(always)]
    pub(super) fn narrow_f16(self, values: [f32; 8]) -> [f16; 8] {
        match self.0 {
            Level::Plain => values.map(f16::from_f32),
            // SAFETY: both other levels include F16C.
            #[cfg(target_arch = "x86_64")]
            _ => bytemuck::cast(unsafe {
                x86::_mm256_cvtps_ph::<{ x86::_MM_FROUND_TO_NEAREST_INT }>(bytemuck::cast(values))
            }),
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    pub use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    #[target_feature(enable = "avx2,f16c")]
    pub fn avx2(body: impl FnOnce()) {
        body();
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,f16c")]
    pub fn avx512(body: impl FnOnce()) {
        body();
    }
}
