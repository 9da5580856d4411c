//! Feeds any bytes to the decoders that `docs/failures.md` lists. The targets in `fuzz/` call these too.

pub use crate::{
    checkpoint::tensor_header,
    control::fuzz::{control_messages, handshake, records},
    engine::fuzz::{frames, messages},
    transport::fuzz::link,
};

#[test]
fn no_bytes_make_a_decoder_panic() {
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..5000 {
        // Small numbers are valid tags, lengths and ranks, so they reach furthest.
        let byte = |_| if rng.u8(..8) == 0 { rng.u8(..) } else { rng.u8(..5) };
        let bytes: Vec<u8> = (0..300).map(byte).collect();
        [control_messages, handshake, records, link, frames, messages, tensor_header]
            .iter()
            .for_each(|decode| decode(&bytes));
    }
}
