//! The link from a process to itself, which only its messages use.

use super::{Header, link::Link};
use crate::{net::LinkError, topology::CHUNK_BYTES};
use std::{collections::VecDeque, io::Read};

#[derive(Default)]
pub(super) struct Loopback {
    headers: VecDeque<Header>,
    payloads: VecDeque<u8>,
}

impl Link for Loopback {
    fn max_payload(&self) -> usize {
        CHUNK_BYTES
    }

    fn send(&mut self, header: &Header, payload: &[u8], _: bool) -> Result<bool, LinkError> {
        if self.payloads.len() >= CHUNK_BYTES {
            return Ok(false);
        }
        self.headers.push_back(*header);
        self.payloads.extend(payload);
        Ok(true)
    }

    fn peek(&mut self) -> Result<Option<Header>, LinkError> {
        Ok(self.headers.front().copied())
    }

    fn read(&mut self, _: usize, rest: &mut [u8]) -> Result<usize, LinkError> {
        self.payloads.read_exact(rest).map_err(|_| LinkError::Closed)?;
        Ok(rest.len())
    }

    fn pop(&mut self) {
        self.headers.pop_front();
    }
}
