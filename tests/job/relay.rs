//! Stands between the ranks of a job, as a hostile network would, and sees every byte.

use crate::harness::{Job, Port, given};
use fastrand::Rng;
use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};
use tierce::{HeterParallelContext, ParallelStrategy, Result};

/// What happens to one direction of a connection, at one of its bytes.
#[derive(Clone, Copy)]
pub enum Harm {
    None,
    /// The connection ends there, and what had been sent beyond is lost.
    Cut,
    Change,
    /// The bytes before it come again.
    Replay,
    /// Its first byte waits this long, as in the queue of a busy rank.
    Queue(Duration),
}

/// Each rank is a node, whose public address leads to the relay.
pub struct Relay {
    pub job: Job,
    /// What has passed, for each direction of each connection that has ended.
    pub recordings: Arc<Mutex<Vec<Vec<u8>>>>,
    ports: Vec<Port>,
}

pub fn join() -> Result<HeterParallelContext> {
    let endpoints = given("ENDPOINTS");
    let endpoints: Vec<_> = endpoints.split(',').map(String::from).collect();
    let own = &endpoints[given("RANK").parse::<usize>().unwrap()];
    HeterParallelContext::new(ParallelStrategy::new(&endpoints, own)?)
}

impl Relay {
    /// Each direction of each connection meets one of the `harms`.
    pub fn new(job: &Job, ranks: usize, harms: &'static [Harm]) -> Self {
        let ports: Vec<_> = (0..ranks).map(|_| Port::reserve()).collect();
        let recordings = Arc::new(Mutex::new(Vec::new()));
        let mut job = job.on(&vec![1; ranks]);
        let mut endpoints = Vec::new();
        for (rank, port) in ports.iter().enumerate() {
            let public = format!("127.0.1.{}", rank + 1);
            job = job.with_on(rank, "TIERCE_ADDRESS", &public);
            endpoints.push(format!("{public}:{}", port.0));
            let listener = TcpListener::bind(&endpoints[rank]).unwrap();
            let target = format!("127.0.0.{}:{}", rank + 1, port.0);
            let recordings = recordings.clone();
            thread::spawn(move || {
                let mut rng = Rng::with_seed(rank as u64);
                for caller in listener.incoming().flatten() {
                    let Ok(called) = TcpStream::connect(&target) else { continue };
                    for ends in [[&caller, &called], [&called, &caller]] {
                        let ends = ends.map(|end| end.try_clone().unwrap());
                        let harm = *rng.choice(harms).unwrap();
                        // Some meet it in the handshake, and most after a few frames.
                        let most = rng.choice([400, 40_000, 400_000, 4_000_000]).unwrap();
                        let place = rng.usize(JOINING_BYTES.min(most / 8)..most);
                        let recordings = recordings.clone();
                        thread::spawn(move || {
                            let recording = pass_on(ends, harm, place);
                            recordings.lock().unwrap().push(recording);
                        });
                    }
                }
            });
        }
        Self { job: job.with("ENDPOINTS", endpoints.join(",")), recordings, ports }
    }

    pub fn open_directions(&self) -> usize {
        Arc::strong_count(&self.recordings) - 1 - self.ports.len()
    }
}

/// A rank gives up joining after a few failed handshakes, so most connections get past theirs.
const JOINING_BYTES: usize = 1000;

fn pass_on([mut from, mut to]: [TcpStream; 2], harm: Harm, place: usize) -> Vec<u8> {
    to.set_nodelay(true).unwrap();
    if let Harm::Queue(time) = harm {
        thread::sleep(time);
    }
    let mut recording = Vec::new();
    let mut buffer = vec![0; 64 << 10];
    while let Ok(read @ 1..) = from.read(&mut buffer) {
        let mut bytes = buffer[..read].to_vec();
        let offset = place.checked_sub(recording.len()).filter(|&offset| offset < read);
        recording.extend(&bytes);
        match (harm, offset) {
            (Harm::Cut, Some(offset)) => {
                let _ = to.write_all(&bytes[..offset]);
                socket2::SockRef::from(&to).set_linger(Some(Duration::ZERO)).unwrap();
                drop([&from, &to].map(|end| end.shutdown(Shutdown::Both)));
                break;
            }
            (Harm::Change, Some(offset)) => bytes[offset] ^= 0x10,
            (Harm::Replay, Some(_)) => bytes = bytes.repeat(2),
            _ => {}
        }
        if to.write_all(&bytes).is_err() {
            let _ = from.shutdown(Shutdown::Both);
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
    recording
}
