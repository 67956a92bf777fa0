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

use super::{
    Error,
    handle::PipelineState,
    item::{Item, unwrap_item},
};
use crate::actor::{Actors, Failure, Reason};

/// Enough to hide the passing of items between threads.
const BUFFER_CAPACITY: usize = 16;

/// The results of a pipeline's last stage. Reading them is the demand that drives the pipeline.
///
/// If the pipeline does not finish, the last item is the error. Dropping the outlet stops it, and
/// each result that was not read is a dead letter.
#[must_use = "dropping the outlet stops the pipeline"]
pub struct Outlet<T> {
    buffer: Arc<OutletBuffer>,
    shared: Arc<PipelineState>,
    is_terminated: bool,
    item: PhantomData<fn() -> T>,
}

/// Results on their way to the reader. Unlike a channel, it tells the driver what has been read.
pub(super) struct OutletBuffer {
    state: Mutex<BufferState>,
    actors: Actors,
    pipeline: String,
    item_type: &'static str,
}

#[derive(Default)]
struct BufferState {
    /// Each with the position that it stems from.
    items: VecDeque<(u64, Item)>,
    /// The positions of those that were read since the driver last looked.
    read: Vec<u64>,
    end: Option<Result<(), Error>>,
    reader: Option<Waker>,
}

impl OutletBuffer {
    pub(super) fn new(actors: &Actors, pipeline: &str, item_type: &'static str) -> Self {
        let actors = actors.clone();
        let pipeline = pipeline.to_owned();
        Self { state: Mutex::default(), actors, pipeline, item_type }
    }

    /// Fills it from `next`, and returns the positions of the items that have been read.
    pub(super) fn refill(&self, mut next: impl FnMut() -> Option<(u64, Item)>) -> Vec<u64> {
        let mut state = self.state.lock();
        while state.items.len() < BUFFER_CAPACITY
            && let Some(item) = next()
        {
            state.items.push_back(item);
        }
        let reader = if state.items.is_empty() { None } else { state.reader.take() };
        let read = std::mem::take(&mut state.read);
        drop(state);
        reader.into_iter().for_each(Waker::wake);
        read
    }

    /// The reader still gets `rest`, which the last stage had finished.
    pub(super) fn close(&self, rest: impl Iterator<Item = (u64, Item)>, end: Result<(), Error>) {
        let mut state = self.state.lock();
        state.items.extend(rest);
        state.end = Some(end);
        let reader = state.reader.take();
        drop(state);
        reader.into_iter().for_each(Waker::wake);
    }
}

/// The driver and the outlet have both gone, in either order.
impl Drop for OutletBuffer {
    fn drop(&mut self) {
        for _ in &self.state.get_mut().items {
            let failure = Failure::NotDelivered(Reason::Stopped);
            self.actors.dead_letter(&self.pipeline, self.item_type, failure);
        }
    }
}

impl<T> Outlet<T> {
    pub(super) fn new(buffer: Arc<OutletBuffer>, shared: Arc<PipelineState>) -> Self {
        Self { buffer, shared, is_terminated: false, item: PhantomData }
    }
}

impl<T: 'static> Stream for Outlet<T> {
    type Item = Result<T, Error>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let mut state = this.buffer.state.lock();
        if let Some((position, item)) = state.items.pop_front() {
            state.read.push(position);
            drop(state);
            this.shared.driver.wake();
            return Poll::Ready(Some(Ok(unwrap_item(item))));
        }
        let Some(end) = &mut state.end else {
            state.reader = Some(cx.waker().clone());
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
