//! Sockets: listening, connecting, the handshake, and every read and write.

mod connection;
mod descriptor;
mod handshake;
mod random;
mod socket;
mod stream;
mod tuning;

pub(crate) use connection::Connection;
pub(crate) use descriptor::{Descriptor, Origin};
pub(crate) use handshake::{Failure, Token};
pub(crate) use random::random;
pub(crate) use socket::{Socket, encode, unix_address};
pub(crate) use stream::{DataStream, LinkError};
pub(crate) use tuning::Statistics;
