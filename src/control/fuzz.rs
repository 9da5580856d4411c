//! What a peer's bytes can reach on the control path.

use super::{
    diagnosis::diagnose,
    message::{Directive, Report, Status},
    protocol::{Calls, Input, Output, Protocol, TICK},
};
use crate::{
    bootstrap::{AddressTable, Applicant, Hello, Root},
    net::{ByteStream, DataStream, Descriptor, Socket, Token, random, unix_address},
    topology::{ContextId, ProcessId, Rank},
};
use std::{
    io::{IoSlice, IoSliceMut, Write},
    net::Ipv4Addr,
    os::unix::net::UnixStream,
};

impl Calls for Status {
    fn status(&self, _: ContextId) -> Status {
        *self
    }

    fn has_slept(&self, _: ContextId) -> bool {
        self.slept_in.is_some()
    }
}

/// As messages of every kind, from every offset, to a leader, a follower and a bootstrap root.
pub fn control_messages(bytes: &[u8]) {
    let status = Status::default();
    let members = [0, 1, 2].map(ProcessId);
    let table = AddressTable {
        job: 0,
        peers: Vec::new(),
        peer_timeout: 50 * TICK,
        round_trips: Default::default(),
    };
    let mut protocols =
        [0, 1].map(|me| Protocol::new(ProcessId(me), 3, table.peer_timeout, &status));
    let mut give = |me: usize, input| {
        protocols[me].handle(input, &status);
        while let Some(output) = protocols[me].next_output() {
            if let Output::Failed(record) | Output::Roll(record) = output {
                assert!(
                    !diagnose(&record.cause, "a call", &members, &table).to_string().is_empty()
                );
            }
        }
    };
    for me in [0, 1] {
        give(me, Input::Open(ContextId::WORLD, members.into()));
        give(me, Input::Followed(ProcessId(2)));
    }
    for rest in (0..bytes.len()).map(|start| &bytes[start..]) {
        postcard::from_bytes::<Report>(rest)
            .into_iter()
            .for_each(|r| give(0, Input::Report(ProcessId(2), r)));
        postcard::from_bytes::<Directive>(rest)
            .into_iter()
            .for_each(|o| give(1, Input::Directive(ProcessId(0), o)));
        if rest.len() % 16 == 0 {
            [0, 1].into_iter().for_each(|me| give(me, Input::Tick));
        }
        if let Ok(Hello::Join(client)) = postcard::from_bytes(rest) {
            let mut root = Root::new(Applicant { rank: Rank(0), world_size: 2, ..*client.clone() });
            let _ = root.admit(*client, Ipv4Addr::LOCALHOST.into());
            assert!(!root.peers().is_empty());
        }
    }
}

/// As a caller's greeting and proof, which must be refused, and then as a message with its length.
pub fn handshake(bytes: &[u8]) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    runtime.block_on(async {
        let address = unix_address(random()).unwrap();
        let listener = Socket::listen(&address).unwrap();
        let caller = Socket::connect(&address).await.unwrap();
        let socket = listener.accept().await.unwrap();
        caller.write_all(&[b"tierce", &bytes[..bytes.len().min(4096)]].concat()).await.unwrap();
        let caller = caller.into_stream();
        caller.finish();
        assert!(Token::new("secret", false).answer(&socket).await.is_err());
        let _ = socket.receive::<Hello>(&mut Vec::new()).await;
    });
}

/// As what follows a real record on an encrypted connection. None of it may be read.
pub fn records(bytes: &[u8]) {
    let (mut forger, receiver) = UnixStream::pair().unwrap();
    let [sender, receiver] = [forger.try_clone().unwrap(), receiver]
        .map(|socket| DataStream::new(Descriptor::new(|| Ok(socket.into())).unwrap()));
    DataStream::encrypt_pair([&sender, &receiver]);
    sender.write(&[IoSlice::new(b"real")], false).unwrap();
    forger.write_all(&bytes[..bytes.len().min(64 << 10)]).unwrap();
    sender.finish();
    let mut room = vec![0; 1 + bytes.len() % 64];
    let mut read = || receiver.read(&mut [IoSliceMut::new(&mut room)]).ok();
    assert_eq!(std::iter::from_fn(&mut read).sum::<usize>(), 4);
}
