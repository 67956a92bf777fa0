//! The description of a producer.

use std::{
    convert::Infallible,
    fmt::{self, Display},
    marker::PhantomData,
    task::{Context, Poll},
};

use actix::{Actor, Handler, Message};
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, LocalBoxStream},
};

use super::{
    Inlet,
    item::{Item, ItemStream},
};
use crate::actor::Address;

/// Where a pipeline's items come from. It is polled only while the first stage has demand.
///
/// Items have positions, counted from 0 or from [`starting_at`](Self::starting_at).
#[must_use]
pub struct Producer<T> {
    pub(super) source: UntypedProducer,
    item: PhantomData<fn() -> T>,
}

/// A producer without its type, before it has reached its scheduler.
pub(super) struct UntypedProducer {
    /// Gives the items from a position on, or `None` if it cannot begin again.
    pub(super) open: Box<dyn FnMut(u64) -> Option<Box<dyn ItemStream>> + Send>,
    pub(super) can_resume: bool,
    /// The position of the next item.
    pub(super) position: u64,
}

impl<T: Send + 'static> Producer<T> {
    /// `open` makes the stream of the items from a position on. It is called at the start, and
    /// after a panic with the position of the next item, so that none is lost or repeated.
    pub fn new<S>(mut open: impl FnMut(u64) -> S + Send + 'static) -> Self
    where
        S: Stream<Item = T> + 'static,
    {
        Self::fallible(move |position| open(position).map(Ok::<T, Infallible>))
    }

    /// As [`Producer::new`]. After an error too, the stream is opened again.
    pub fn fallible<S, E: Display>(mut open: impl FnMut(u64) -> S + Send + 'static) -> Self
    where
        S: Stream<Item = Result<T, E>> + 'static,
    {
        Self::of(true, move |position| {
            let erase = |item: Result<T, E>| match item {
                Ok(item) => Ok(Box::new(item) as Item),
                Err(error) => Err(error.to_string()),
            };
            Some(Box::new(open(position).map(erase).boxed_local()))
        })
    }

    /// A stream that cannot be opened again. If it panics, the pipeline drains and fails.
    pub fn once(stream: impl Stream<Item = T> + Send + 'static) -> Self {
        let mut items = Some(stream.map(|item| Ok(Box::new(item) as Item)));
        Self::of(false, move |_| Some(Box::new(items.take()?.boxed_local())))
    }

    /// An actor, on any node, that replies to `request(position)` with some of the items from that
    /// position on, and with none at the end. The next request waits until those have been taken. A
    /// request that fails is made again, so it must be safe to repeat.
    pub fn at<A, M>(
        address: Address<A>,
        request: impl Fn(u64) -> M + Clone + Send + 'static,
    ) -> Self
    where
        A: Actor + Handler<M>,
        M: Message<Result = Vec<T>> + Send + 'static,
    {
        Self::fallible(move |position| {
            let address = address.clone();
            let request = request.clone();
            let batches = stream::try_unfold(position, move |position| {
                let asked = address.ask(request(position));
                async move {
                    let items = asked.await.map_err(|error| error.to_string())?;
                    let next = position.saturating_add(items.len() as u64);
                    let items = stream::iter(items.into_iter().map(Ok::<T, String>));
                    Ok::<_, String>((next > position).then_some((items, next)))
                }
            });
            batches.try_flatten()
        })
    }

    /// A producer that is fed through a [`Sink`](futures_util::Sink). It ends when every clone of
    /// the inlet has been closed or dropped.
    pub fn inlet() -> (Inlet<T>, Self) {
        let (inlet, receiver) = Inlet::<T>::new();
        let mut receiver = Some(receiver);
        (inlet, Self::of(false, move |_| Some(Box::new(receiver.take()?))))
    }

    /// The position of its first item: what an earlier run had [settled](super::Status::settled).
    pub fn starting_at(mut self, position: u64) -> Self {
        self.source.position = position;
        self
    }

    fn of(
        can_resume: bool,
        open: impl FnMut(u64) -> Option<Box<dyn ItemStream>> + Send + 'static,
    ) -> Self {
        Self {
            source: UntypedProducer { open: Box::new(open), can_resume, position: 0 },
            item: PhantomData,
        }
    }
}

impl<T> fmt::Debug for Producer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Producer(from {})", self.source.position)
    }
}

impl ItemStream for LocalBoxStream<'static, Result<Item, String>> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Item, String>>> {
        self.poll_next_unpin(cx)
    }
}
