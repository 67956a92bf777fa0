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

use super::{Inlet, Item};
use crate::actor::Address;

/// Where a pipeline's items come from. It is polled only while the first stage has demand.
///
/// Items have positions, counted from 0 or from [`starting_at`](Self::starting_at).
#[must_use]
pub struct Producer<T> {
    pub(super) source: Box<dyn Source>,
    pub(super) position: u64,
    item: PhantomData<fn() -> T>,
}

/// A producer without its type, before it has reached its scheduler.
pub(super) trait Source: Send {
    /// The items from `position` on. `None` if it cannot begin again.
    fn open(&mut self, position: u64) -> Option<Box<dyn Feed>>;

    fn can_resume(&self) -> bool;
}

pub(super) trait Feed {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Item, String>>>;

    /// Accepts nothing more. Says whether it may still give items that it has accepted.
    fn close(&mut self) -> bool {
        false
    }

    /// One of those, without waiting.
    fn leftover(&mut self) -> Option<Item> {
        None
    }
}

type Items = LocalBoxStream<'static, Result<Item, String>>;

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
        Self::of(Resumable(Box::new(move |position| {
            let erase = |item: Result<T, E>| match item {
                Ok(item) => Ok(Box::new(item) as Item),
                Err(error) => Err(error.to_string()),
            };
            open(position).map(erase).boxed_local()
        })))
    }

    /// A stream that cannot be opened again. If it panics, the pipeline drains and fails.
    pub fn once(stream: impl Stream<Item = T> + Send + 'static) -> Self {
        let items = stream.map(|item| Ok(Box::new(item) as Item));
        Self::of(Once(Some(Box::new(move || Box::new(items.boxed_local())))))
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
        let (inlet, hopper) = Inlet::<T>::new();
        (inlet, Self::of(Once(Some(Box::new(move || Box::new(hopper))))))
    }

    /// The position of its first item: what an earlier run had [settled](super::Status::settled).
    pub fn starting_at(mut self, position: u64) -> Self {
        self.position = position;
        self
    }

    fn of(source: impl Source + 'static) -> Self {
        Self { source: Box::new(source), position: 0, item: PhantomData }
    }
}

impl<T> fmt::Debug for Producer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Producer(from {})", self.position)
    }
}

struct Resumable(Box<dyn FnMut(u64) -> Items + Send>);

impl Source for Resumable {
    fn open(&mut self, position: u64) -> Option<Box<dyn Feed>> {
        Some(Box::new((self.0)(position)))
    }

    fn can_resume(&self) -> bool {
        true
    }
}

struct Once(Option<Box<dyn FnOnce() -> Box<dyn Feed> + Send>>);

impl Source for Once {
    fn open(&mut self, _: u64) -> Option<Box<dyn Feed>> {
        self.0.take().map(|open| open())
    }

    fn can_resume(&self) -> bool {
        false
    }
}

impl Feed for Items {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Item, String>>> {
        self.poll_next_unpin(cx)
    }
}
