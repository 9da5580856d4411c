//! Sockets: listening, connecting, the handshake, encryption, and every read and write.

mod admission;
mod byte_stream;
mod cipher;
mod connection;
mod descriptor;
mod handshake;
mod hangups;
mod noise;
mod random;
mod rejection;
mod socket;
mod stream;
mod tuning;

pub(crate) use admission::admit;
pub(crate) use byte_stream::{ByteStream, Closed, LinkError};
pub(crate) use connection::{Connection, Heard};
pub(crate) use descriptor::{Descriptor, Origin};
pub(crate) use handshake::{Failure, Token};
pub(crate) use hangups::Hangups;
pub(crate) use random::random;
pub(crate) use socket::{Socket, encode, set_zone, unix_address};
pub(crate) use stream::DataStream;
pub(crate) use tuning::Statistics;
