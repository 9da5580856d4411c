//! The two directions of a TCP link, as one [`Link`].

use super::{crew::Crew, reader::Reader, tuner::Path, writer::Writer};
use crate::{
    net::{DataStream, LinkError},
    topology::CHUNK_BYTES,
    transport::{Header, link::Link},
};
use std::sync::Arc;

pub(crate) struct TcpLink {
    pub(in crate::transport) reader: Reader,
    pub(in crate::transport) writer: Writer,
}

impl TcpLink {
    pub fn new(first: Arc<DataStream>, path: Path, crew: Arc<Crew>) -> Self {
        Self {
            reader: Reader::new(first.clone(), crew.clone()),
            writer: Writer::new(first, path, crew),
        }
    }
}

impl Link for TcpLink {
    fn max_payload(&self) -> usize {
        CHUNK_BYTES
    }

    #[inline]
    fn crosses_network(&self) -> bool {
        true
    }

    #[inline]
    fn send(&mut self, header: &Header, payload: &[u8], more: bool) -> Result<bool, LinkError> {
        self.writer.send(header, payload, more)
    }

    #[inline]
    fn flush(&mut self) -> Result<bool, LinkError> {
        self.writer.flush()
    }

    fn anticipate(&mut self, header: &Header, room: &mut [u8]) -> Result<Option<usize>, LinkError> {
        self.reader.anticipate(header, room)
    }

    #[inline]
    fn peek(&mut self) -> Result<Option<Header>, LinkError> {
        self.reader.peek()
    }

    #[inline]
    fn read(&mut self, _: usize, rest: &mut [u8]) -> Result<usize, LinkError> {
        self.reader.read(rest)
    }

    fn is_drained(&self) -> bool {
        self.reader.is_drained()
    }

    #[inline]
    fn pop(&mut self) {
        self.reader.pop();
    }
}
