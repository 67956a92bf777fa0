//! A pipeline's end, as a stream.

use std::{
    collections::VecDeque,
    fmt,
    marker::PhantomData,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use futures_util::{Stream, stream::FusedStream};
use parking_lot::Mutex;

use super::{Error, Item, handle::Shared, unwrap_item};
use crate::actor::{Actors, Failure, Reason};

/// Enough to hide the passing of items between threads.
const TRAY_CAPACITY: usize = 16;

/// The results of a pipeline's last stage. Reading them is the demand that drives the pipeline.
///
/// If the pipeline does not finish, the last item is the error. Dropping the outlet stops it, and
/// each result that was not read is a dead letter.
#[must_use = "dropping the outlet stops the pipeline"]
pub struct Outlet<T> {
    tray: Arc<Tray>,
    shared: Arc<Shared>,
    is_terminated: bool,
    item: PhantomData<fn() -> T>,
}

/// Results on their way to the reader. Unlike a channel, it tells the driver what has been read.
pub(super) struct Tray {
    contents: Mutex<Contents>,
    actors: Actors,
    pipeline: String,
    item_type: &'static str,
}

#[derive(Default)]
struct Contents {
    /// Each with the position that it stems from.
    items: VecDeque<(u64, Item)>,
    /// The positions of those that were read since the driver last looked.
    read: Vec<u64>,
    end: Option<Result<(), Error>>,
    reader: Option<Waker>,
}

impl Tray {
    pub(super) fn new(actors: &Actors, pipeline: &str, item_type: &'static str) -> Self {
        let actors = actors.clone();
        let pipeline = pipeline.to_owned();
        Self { contents: Mutex::default(), actors, pipeline, item_type }
    }

    /// Fills it from `next`, and returns the positions of the items that have been read.
    pub(super) fn refill(&self, mut next: impl FnMut() -> Option<(u64, Item)>) -> Vec<u64> {
        let mut contents = self.contents.lock();
        while contents.items.len() < TRAY_CAPACITY
            && let Some(item) = next()
        {
            contents.items.push_back(item);
        }
        let reader = if contents.items.is_empty() { None } else { contents.reader.take() };
        let read = std::mem::take(&mut contents.read);
        drop(contents);
        reader.into_iter().for_each(Waker::wake);
        read
    }

    /// The reader still gets `rest`, which the last stage had finished.
    pub(super) fn close(&self, rest: impl Iterator<Item = (u64, Item)>, end: Result<(), Error>) {
        let mut contents = self.contents.lock();
        contents.items.extend(rest);
        contents.end = Some(end);
        let reader = contents.reader.take();
        drop(contents);
        reader.into_iter().for_each(Waker::wake);
    }
}

/// The driver and the outlet have both gone, in either order.
impl Drop for Tray {
    fn drop(&mut self) {
        for _ in &self.contents.get_mut().items {
            let failure = Failure::NotDelivered(Reason::Stopped);
            self.actors.dead_letter(&self.pipeline, self.item_type, failure);
        }
    }
}

impl<T> Outlet<T> {
    pub(super) fn new(tray: Arc<Tray>, shared: Arc<Shared>) -> Self {
        Self { tray, shared, is_terminated: false, item: PhantomData }
    }
}

impl<T: 'static> Stream for Outlet<T> {
    type Item = Result<T, Error>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let mut contents = this.tray.contents.lock();
        if let Some((position, item)) = contents.items.pop_front() {
            contents.read.push(position);
            drop(contents);
            this.shared.driver.wake();
            return Poll::Ready(Some(Ok(unwrap_item(item))));
        }
        let Some(end) = &mut contents.end else {
            contents.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        let error = std::mem::replace(end, Ok(())).err();
        this.is_terminated = error.is_none();
        Poll::Ready(error.map(Err))
    }
}

impl<T: 'static> FusedStream for Outlet<T> {
    fn is_terminated(&self) -> bool {
        self.is_terminated
    }
}

impl<T> Drop for Outlet<T> {
    fn drop(&mut self) {
        self.shared.stop();
    }
}

impl<T> fmt::Debug for Outlet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Outlet({:?})", self.shared.name)
    }
}
