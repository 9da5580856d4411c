//! The calls between two ranks.

use crate::{
    arguments::{duration, rank, result_place},
    batch,
    call::{make_call, try_call},
    context::{opened, tierce_context},
    status::{Outcome, guarded, refused, tierce_status},
    types::{code_of, tierce_type},
};
use std::ffi::{c_int, c_void};
use tierce::binding::{self, Kind};

/// In place of a sender, this accepts any.
pub const TIERCE_ANY_RANK: c_int = -1;

/// Describes a message that waits for its receive.
#[repr(C)]
pub struct tierce_envelope {
    /// The sender, or -1 if there is no message.
    pub from: c_int,
    pub dtype: tierce_type,
    pub tag: u64,
    pub count: usize,
}

fn sender_or_any(from: c_int) -> Outcome<Option<usize>> {
    (from != TIERCE_ANY_RANK).then(|| rank("sender", from)).transpose()
}

/// Sends `input` with tag 0. It ends only once rank `to` has received it, so ranks that send to each other must
/// do so in a batch, or with `tierce_send_recv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_send(
    ctx: *mut tierce_context,
    input: *const c_void,
    count: usize,
    dtype: tierce_type,
    to: c_int,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("send", ctx, dtype, stream, |call| {
            let kind = Kind::Send { to: rank("receiver", to)?, tag: 0 };
            call.reading(kind, call.array("input", input, count)?)
        })
    }
}

/// Fills `output` with the next message of tag 0 from rank `from`, which must have this count and type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_recv(
    ctx: *mut tierce_context,
    output: *mut c_void,
    count: usize,
    dtype: tierce_type,
    from: c_int,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("recv", ctx, dtype, stream, |call| {
            let kind = Kind::Recv { from: Some(rank("sender", from)?), tag: 0 };
            call.writing(kind, call.array("output", output, count)?)
        })
    }
}

/// As `tierce_send`, with a tag. Messages with the same sender, receiver and tag arrive in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_send_tagged(
    ctx: *mut tierce_context,
    input: *const c_void,
    count: usize,
    dtype: tierce_type,
    to: c_int,
    tag: u64,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("send_tagged", ctx, dtype, stream, |call| {
            let kind = Kind::Send { to: rank("receiver", to)?, tag };
            call.reading(kind, call.array("input", input, count)?)
        })
    }
}

/// As `tierce_recv`, with a tag. `from` may be `TIERCE_ANY_RANK`. Unless `sender` is NULL, it gets the sender's
/// rank. That is known only once the call has ended, so it must be NULL in a batch or with a stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_recv_tagged(
    ctx: *mut tierce_context,
    output: *mut c_void,
    count: usize,
    dtype: tierce_type,
    from: c_int,
    tag: u64,
    sender: *mut c_int,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    guarded("recv_tagged", || unsafe {
        if !sender.is_null() && (batch::is_open() || !stream.is_null()) {
            return refused("a place for the sender, but does not wait for the message");
        }
        let found = try_call("recv_tagged", ctx, dtype, stream, |call| {
            let kind = Kind::Recv { from: sender_or_any(from)?, tag };
            call.writing(kind, call.array("output", output, count)?)
        })?;
        if let Some(found) = found.filter(|_| !sender.is_null()) {
            sender.write(found as c_int);
        }
        Ok(())
    })
}

/// A `tierce_send` and a `tierce_recv` at once, so that a ring of them cannot deadlock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_send_recv(
    ctx: *mut tierce_context,
    input: *const c_void,
    input_count: usize,
    to: c_int,
    output: *mut c_void,
    output_count: usize,
    from: c_int,
    dtype: tierce_type,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("send_recv", ctx, dtype, stream, |call| {
            let kind = Kind::SendRecv { to: rank("receiver", to)?, from: rank("sender", from)? };
            let input = call.array("input", input, input_count)?;
            let output = call.array("output", output, output_count)?;
            call.between(kind, input, output)
        })
    }
}

/// Waits for at most `seconds` for a message that no receive has taken, describes it, and leaves it there.
/// `from` may be `TIERCE_ANY_RANK`, and a null `tag` accepts any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_probe(
    ctx: *mut tierce_context,
    from: c_int,
    tag: *const u64,
    seconds: f64,
    envelope: *mut tierce_envelope,
) -> tierce_status {
    // SAFETY: the header's rules.
    guarded("probe", || unsafe {
        let envelope =
            result_place(envelope, tierce_envelope { from: -1, dtype: 0, tag: 0, count: 0 })?;
        let tag = tag.as_ref().copied();
        if let Some(found) = opened(ctx)?.probe(sender_or_any(from)?, tag, duration(seconds)?)? {
            let dtype = code_of(binding::type_of(&found));
            *envelope = tierce_envelope {
                from: found.from as c_int,
                dtype,
                tag: found.tag,
                count: found.len,
            };
        }
        Ok(())
    })
}
