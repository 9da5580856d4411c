//! Joins on another thread, so that Python's can serve the store and see Ctrl-C.

use crate::{
    errors::{Front, local_error},
    interrupt::{self, TICK},
};
use pyo3::prelude::*;
use std::{
    error::Error,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};
use tierce::{
    HeterParallelContext, Options, Result, Store,
    binding::{self, from_store_at},
};

const THREAD_DIED: &str = "the thread that joins has died";

enum Event {
    Set(String, Vec<u8>),
    Get(String, Duration, mpsc::Sender<Vec<u8>>),
    Joined(Box<Result<HeterParallelContext>>),
}

struct Relay(mpsc::Sender<Event>);

impl Store for Relay {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), Box<dyn Error + Send + Sync>> {
        Ok(self.0.send(Event::Set(key.into(), value.into()))?)
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>, Box<dyn Error + Send + Sync>> {
        let (answer, value) = mpsc::channel();
        self.0.send(Event::Get(key.into(), timeout, answer))?;
        Ok(value.recv()?)
    }
}

/// `store` has `set(key, value)`, `get(key, timeout)`, and the `host` that it is on, if any.
pub fn join(
    store: &Bound<PyAny>,
    rank: usize,
    size: usize,
    options: Options,
) -> PyResult<Result<HeterParallelContext>> {
    let py = store.py();
    let host: Option<String> = store.getattr("host")?.extract()?;
    let (relay, mut events) = mpsc::channel();
    thread::Builder::new().name("tierce-join".into()).spawn(move || {
        let joined = from_store_at(&Relay(relay.clone()), host.as_deref(), rank, size, options);
        // Nobody listens after an interruption.
        let _ = relay.send(Event::Joined(Box::new(joined)));
    })?;
    loop {
        let events = &mut events;
        match py.detach(move || events.recv_timeout(TICK)) {
            Ok(Event::Set(key, value)) => drop(store.call_method1("set", (key, value))?),
            Ok(Event::Get(key, timeout, answer)) => {
                let _ = answer.send(store.call_method1("get", (key, timeout))?.extract()?);
            }
            Ok(Event::Joined(joined)) => return Ok(*joined),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(local_error(THREAD_DIED));
            }
        }
    }
}

/// Joins by the launcher's variables.
pub fn from_env(py: Python, options: Options, front: Front) -> PyResult<HeterParallelContext> {
    let (sender, mut outcome) = mpsc::channel();
    thread::Builder::new().name("tierce-join".into()).spawn(move || {
        let _ = sender.send(HeterParallelContext::from_env_with(options));
    })?;
    let joined = loop {
        let outcome = &mut outcome;
        match py.detach(move || outcome.recv_timeout(TICK)) {
            Ok(joined) => break joined,
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => return Err(front.refusal(THREAD_DIED)),
        }
    };
    let context = joined.map_err(|error| front.exception(py, &error, &[]))?;
    interrupt::count_presses();
    context.on_long_wait(interrupt::hook);
    Ok(context)
}

/// The address at which others reach this process, if the variables give one.
#[pyfunction]
pub fn chosen_address() -> PyResult<Option<String>> {
    let address = binding::chosen_address().map_err(|error| local_error(error.to_string()))?;
    Ok(address.map(|address| address.to_string()))
}
