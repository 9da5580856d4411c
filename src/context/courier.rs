//! Runs messages: a blocking one on its caller's thread, and the started ones together on another.

use super::messages::Mail;
use crate::{
    control::{HOOK_PERIOD, Membership, spawn_background},
    error::{Error, Result},
    topology::Rank,
    transport::Post,
};
use std::{
    pin::{Pin, pin},
    sync::{Arc, Mutex, PoisonError, mpsc},
    task::{Context, Poll, Waker},
    thread::JoinHandle,
    time::{Duration, Instant},
};

/// A started message. Its future is not `Send`, so it is built on the thread that polls it.
pub(super) type Errand<'a> =
    Box<dyn FnOnce() -> Pin<Box<dyn Future<Output = ()> + 'a>> + Send + 'a>;

pub(super) struct Courier {
    pub mail: Arc<Mail>,
    thread: Mutex<Option<(mpsc::Sender<Errand<'static>>, JoinHandle<()>)>>,
}

fn poll<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

impl Courier {
    pub fn new(membership: Arc<Membership>, me: Rank, crowded: bool) -> Result<Self> {
        let post = Post::new(membership, crowded)
            .map_err(|cause| Error::system("make an epoll", cause))?;
        Ok(Self { mail: Arc::new(Mail::new(post, me)), thread: Mutex::new(None) })
    }

    pub fn block_on<T>(&self, message: impl Future<Output = T>) -> T {
        let mut message = pin!(message);
        self.mail.post.block_on(|| poll(message.as_mut()))
    }

    pub fn start(&self, errand: Errand<'static>) {
        let mut thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner);
        if thread.is_none() {
            let (mail, (sender, inbox)) = (self.mail.clone(), mpsc::channel());
            let spawned = spawn_background("tierce-mail", move || serve(&mail, &inbox));
            *thread = spawned.ok().map(|handle| (sender, handle));
        }
        match thread.as_ref().filter(|_| self.mail.post.peers.job.origin.is_here()) {
            Some((sender, _)) => drop(sender.send(errand)),
            // With no thread to be had, the message still goes, only not in the background.
            None => self.block_on(errand()),
        }
        self.mail.post.wake();
    }
}

fn serve(mail: &Mail, inbox: &mpsc::Receiver<Errand<'static>>) {
    for first in inbox {
        let mut messages = vec![first()];
        mail.post.block_on(|| {
            messages.extend(inbox.try_iter().map(|errand| errand()));
            messages.retain_mut(|message| poll(message.as_mut()).is_pending());
            if messages.is_empty() { Poll::Ready(()) } else { Poll::Pending }
        });
    }
}

/// Waits for the messages that were started.
impl Drop for Courier {
    fn drop(&mut self) {
        match self.thread.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            Some((sender, thread)) if self.mail.post.peers.job.origin.is_here() => {
                drop(sender);
                let mut consulted = Instant::now();
                while !thread.is_finished() {
                    std::thread::sleep(Duration::from_micros(100).max(consulted.elapsed() / 4));
                    if consulted.elapsed() > HOOK_PERIOD {
                        self.mail.post.peers.consult_hook();
                        consulted = Instant::now();
                    }
                }
                let _ = thread.join();
            }
            inherited => std::mem::forget(inherited),
        }
    }
}
