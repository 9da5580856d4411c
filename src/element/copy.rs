//! Copies payloads into and out of memory that another core also uses.

use super::isa::Isa;
use std::sync::LazyLock;

/// Below this size the C library uses vector instructions by itself.
const LIBRARY_BYTES: usize = 1 << 10;
const BLOCK: usize = 128;

/// As `copy_from_slice`. For large copies the C library uses `rep movsb`, which is usually the fastest
/// way. On AMD's Zen 3 it takes up to five times as long as a loop, at the alignments that `malloc` gives.
#[inline]
pub(crate) fn copy(target: &mut [u8], source: &[u8]) {
    if source.len() > LIBRARY_BYTES && *PREFERS_LOOP {
        copy_in_loop(Isa::best(), target, source);
    } else {
        target.copy_from_slice(source);
    }
}

/// Only AMD's processors have SSE4a, and they have had AVX-512 since Zen 4.
#[cfg(target_arch = "x86_64")]
static PREFERS_LOOP: LazyLock<bool> = LazyLock::new(|| {
    std::is_x86_feature_detected!("sse4a") && !std::is_x86_feature_detected!("avx512f")
});
#[cfg(not(target_arch = "x86_64"))]
static PREFERS_LOOP: LazyLock<bool> = LazyLock::new(|| false);

pub(super) fn copy_in_loop(isa: Isa, target: &mut [u8], source: &[u8]) {
    assert_eq!(target.len(), source.len());
    // Stores that cross a cache line cost more than such loads.
    let head = target.as_ptr().align_offset(64).min(target.len());
    let (target_head, target) = target.split_at_mut(head);
    let (source_head, source) = source.split_at(head);
    let (target_blocks, target_tail) = target.as_chunks_mut::<BLOCK>();
    let (source_blocks, source_tail) = source.as_chunks::<BLOCK>();
    target_head.copy_from_slice(source_head);
    isa.run(
        #[inline(always)]
        || {
            for (target, source) in target_blocks.iter_mut().zip(source_blocks) {
                *target = *source;
                // Without this, the compiler would turn the loop into a call of the C library.
                std::hint::black_box(());
            }
        },
    );
    target_tail.copy_from_slice(source_tail);
}
