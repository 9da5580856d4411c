//! Keeps the network's thread out of the driver, even when it drops the last owner of something.
//!
//! Freeing can wait for the device, and the device may be waiting for that very thread.

use std::{
    cell::RefCell,
    ops::Deref,
    sync::mpsc::{Sender, channel},
    thread::{Builder, JoinHandle},
};

type Garbage = Box<dyn Send>;

/// A thread that drops things, which starts when it is first needed.
#[derive(Default)]
struct Janitor(Option<(Sender<Garbage>, JoinHandle<()>)>);

thread_local! {
    static JANITOR: RefCell<Option<Janitor>> = const { RefCell::new(None) };
}

impl Janitor {
    /// With no thread to be had, the garbage is leaked.
    fn take(&mut self, garbage: Garbage) {
        if self.0.is_none() {
            let (sender, receiver) = channel();
            let builder = Builder::new().name("tierce-janitor".into());
            let thread = builder.spawn(|| receiver.into_iter().for_each(drop));
            self.0 = thread.ok().map(|thread| (sender, thread));
        }
        match &self.0 {
            Some((sender, _)) => drop(sender.send(garbage).map_err(std::mem::forget)),
            None => std::mem::forget(garbage),
        }
    }
}

/// Runs `work`, and has another thread drop every [`Disposable`] that this one lets go of meanwhile.
pub(crate) fn outside_the_driver(work: impl FnOnce()) {
    JANITOR.set(Some(Janitor::default()));
    work();
    if let Some(Janitor(Some((sender, thread)))) = JANITOR.take() {
        drop(sender);
        let _ = thread.join();
    }
}

/// A value whose drop may call the driver.
pub(crate) struct Disposable<T: Send + 'static>(Option<T>);

impl<T: Send> Disposable<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn into_inner(mut self) -> T {
        self.0.take().expect("the value is there until now")
    }
}

impl<T: Send> Deref for Disposable<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("the value is there until the drop")
    }
}

impl<T: Send> Drop for Disposable<T> {
    fn drop(&mut self) {
        let _ = JANITOR.try_with(|janitor| {
            if let Some(janitor) = &mut *janitor.borrow_mut()
                && let Some(value) = self.0.take()
            {
                janitor.take(Box::new(value));
            }
        });
    }
}
