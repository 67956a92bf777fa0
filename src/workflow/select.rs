//! Races whose winner is the same in every replay.

use std::{future::poll_fn, pin::pin, task::Poll};

/// The output of one of two futures.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Either<A, B> {
    /// The first future won.
    First(A),
    /// The second future won.
    Second(B),
}

/// Waits for the first of two futures, and drops the other, which cancels its steps. If both are
/// ready, `first` wins. To keep the loser, pin it and pass `&mut` to it.
pub async fn select<A: Future, B: Future>(first: A, second: B) -> Either<A::Output, B::Output> {
    let mut first = pin!(first);
    let mut second = pin!(second);
    let race = poll_fn(|cx| match first.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Either::First(output)),
        Poll::Pending => second.as_mut().poll(cx).map(Either::Second),
    });
    race.await
}

/// Like [`select`], for any number of futures. It gives the winner's place and output, or `None`
/// if there is no future.
pub async fn select_all<F: Future>(all: impl IntoIterator<Item = F>) -> Option<(usize, F::Output)> {
    let all: Vec<_> = all.into_iter().map(Box::pin).collect();
    if all.is_empty() {
        return None;
    }
    let (output, place, _) = futures_util::future::select_all(all).await;
    Some((place, output))
}
