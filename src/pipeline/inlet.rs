//! A pipeline's beginning, as a sink.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::Sink;
use parking_lot::RwLock;
use tokio::sync::mpsc::{self, Receiver};
use tokio_util::sync::PollSender;

use super::{
    Closed,
    item::{Item, ItemStream},
};

/// An inlet only has to hide the passing of items between threads; the stages do the buffering.
const CAPACITY: usize = 16;

/// Feeds a pipeline, and is ready only while that has demand. Made by
/// [`Producer::inlet`](super::Producer::inlet).
///
/// An item that was sent is in the pipeline's care. To know that it has been handled, close the
/// inlet and await [`Pipeline::finished`](super::Pipeline::finished).
pub struct Inlet<T> {
    sender: PollSender<T>,
    /// Room that was reserved in a channel takes an item even after the close, which would lose it.
    is_closed: Arc<RwLock<bool>>,
}

/// The pipeline's side of an inlet.
pub(super) struct InletReceiver<T> {
    receiver: Receiver<T>,
    is_closed: Arc<RwLock<bool>>,
}

impl<T: Send> Inlet<T> {
    pub(super) fn new() -> (Self, InletReceiver<T>) {
        let (sender, receiver) = mpsc::channel(CAPACITY);
        let is_closed = Arc::default();
        let inlet = Self { sender: PollSender::new(sender), is_closed: Arc::clone(&is_closed) };
        (inlet, InletReceiver { receiver, is_closed })
    }
}

impl<T: Send> Sink<T> for Inlet<T> {
    type Error = Closed<T>;

    /// A pipeline that has ended is ready, so that `start_send` can hand the item back.
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Closed<T>>> {
        self.sender.poll_reserve(cx).map(|_| Ok(()))
    }

    fn start_send(self: Pin<&mut Self>, item: T) -> Result<(), Closed<T>> {
        let Self { sender, is_closed } = self.get_mut();
        let is_closed = is_closed.read();
        if *is_closed {
            return Err(Closed(item));
        }
        sender
            .send_item(item)
            .map_err(|error| Closed(error.into_inner().expect("a refused item is handed back")))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), Closed<T>>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), Closed<T>>> {
        self.sender.abort_send();
        self.sender.close();
        Poll::Ready(Ok(()))
    }
}

impl<T> Clone for Inlet<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), is_closed: self.is_closed.clone() }
    }
}

impl<T> fmt::Debug for Inlet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inlet").finish_non_exhaustive()
    }
}

impl<T: Send + 'static> ItemStream for InletReceiver<T> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Item, String>>> {
        if *self.is_closed.read() {
            return Poll::Ready(self.leftover().map(Ok));
        }
        self.receiver.poll_recv(cx).map(|item| item.map(|item| Ok(Box::new(item) as Item)))
    }

    fn close(&mut self) -> bool {
        *self.is_closed.write() = true;
        self.receiver.close();
        true
    }

    fn leftover(&mut self) -> Option<Item> {
        self.receiver.try_recv().ok().map(|item| Box::new(item) as Item)
    }
}

/// If the pipeline never started.
impl<T> Drop for InletReceiver<T> {
    fn drop(&mut self) {
        *self.is_closed.write() = true;
    }
}
