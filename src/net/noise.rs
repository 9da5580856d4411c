//! The Noise handshake that gives an encrypted connection its keys.
//!
//! Each end brings a new X25519 key, and both mix in the token. So only holders of the token get the
//! keys, and a token that leaks later opens no recorded connection.

use sha2::{Digest, Sha256};
use snow::{
    Builder, HandshakeState,
    resolvers::{DefaultResolver, FallbackResolver, RingResolver},
};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// Each of its two messages is a public key and a tag, with any payload between them.
pub(super) const MESSAGE_BYTES: usize = 48;

/// The handshake fails unless both ends have the same `secret` and `prologue`.
pub(super) fn begin(secret: &str, prologue: &[u8], is_caller: bool) -> HandshakeState {
    let key: [u8; 32] = Sha256::new_with_prefix(PROTOCOL).chain_update(secret).finalize().into();
    let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
    let build = || {
        let builder = Builder::with_resolver(PROTOCOL.parse()?, Box::new(resolver));
        let builder = builder.psk(0, &key)?.prologue(prologue)?;
        if is_caller { builder.build_initiator() } else { builder.build_responder() }
    };
    build().expect("the protocol's parts are compiled in")
}

/// The keys of a caller and of its listener.
#[cfg(any(test, fuzzing))]
pub(super) fn pair() -> [snow::TransportState; 2] {
    let [mut caller, mut listener] = [true, false].map(|is_caller| begin("secret", &[], is_caller));
    let mut message = [0; 2 * MESSAGE_BYTES];
    let len = caller.write_message(&[], &mut message).unwrap();
    listener.read_message(&message[..len], &mut []).unwrap();
    let len = listener.write_message(&[], &mut message).unwrap();
    caller.read_message(&message[..len], &mut []).unwrap();
    [caller, listener].map(|end| end.into_transport_mode().unwrap())
}
