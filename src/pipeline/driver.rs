//! The actor that moves a pipeline's items from stage to stage, as far as each has demand.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{self, Poll},
};

use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context, fut::wrap_future};

use super::{Error, handle::Shared, intake::Intake, outlet::Tray, station::Station};

/// Passes over the stages in one turn. A turn must end even if the producer is always ready.
const PASSES_PER_TURN: usize = 4;

/// For each position that is not settled, how many items in the pipeline stem from it.
#[derive(Default)]
pub(super) struct Ledger(BTreeMap<u64, usize>);

impl Ledger {
    pub(super) fn add(&mut self, position: u64, items: usize) {
        *self.0.entry(position).or_default() += items;
    }

    pub(super) fn remove(&mut self, position: u64) {
        match self.0.get_mut(&position) {
            Some(items) if *items > 1 => *items -= 1,
            _ => _ = self.0.remove(&position),
        }
    }
}

/// However it ends, its drop hands back the items that it holds.
pub(super) struct Driver {
    pub(super) shared: Arc<Shared>,
    pub(super) intake: Intake,
    /// At least one.
    pub(super) stations: Vec<Station>,
    /// `None` if the last stage is the consumer.
    pub(super) tray: Option<Arc<Tray>>,
    pub(super) ledger: Ledger,
    pub(super) outcome: Result<(), Error>,
}

/// Runs a [`Driver`], and ends with it.
pub(super) struct Host(pub(super) Option<Driver>);

impl Actor for Host {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let Some(mut driver) = self.0.take() else { return ctx.stop() };
        let run = async move {
            let outcome = poll_fn(|cx| driver.poll(cx)).await;
            driver.finish(outcome);
        };
        ctx.spawn(wrap_future(run).map(|(), _: &mut Self, ctx: &mut Context<Self>| ctx.stop()));
    }
}

impl Driver {
    fn poll(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.shared.driver.register(cx.waker());
        let mut has_moved = !self.shared.must_stop.load(Relaxed);
        if self.shared.must_drain.load(Relaxed) {
            self.intake.close();
        }
        for _ in 0..PASSES_PER_TURN {
            has_moved = has_moved && self.pass(cx)?;
        }
        self.publish();
        match &self.intake.end {
            Some(end) if self.ledger.0.is_empty() => {
                Poll::Ready(end.clone().map_err(Error::Producer))
            }
            _ if self.shared.must_stop.load(Relaxed) => Poll::Ready(Err(Error::Stopped)),
            _ => {
                if has_moved {
                    cx.waker().wake_by_ref();
                }
                Poll::Pending
            }
        }
    }

    /// Says whether anything moved.
    fn pass(&mut self, cx: &mut task::Context<'_>) -> Result<bool, Error> {
        let Self { intake, stations, tray, ledger, .. } = self;
        let mut has_moved = false;
        let mut before: Option<&mut Station> = None;
        for station in stations {
            while station.has_demand() {
                let next = match &mut before {
                    Some(before) => before.take(),
                    None => intake.next(cx).inspect(|(position, _)| ledger.add(*position, 1)),
                };
                let Some(item) = next else { break };
                station.accept(item);
                has_moved = true;
            }
            has_moved |= station.advance(cx, ledger)?;
            before = Some(station);
        }
        let last = before.expect("a pipeline has a stage");
        let mut take = || last.take().inspect(|_| has_moved = true);
        let consumed = match tray {
            Some(tray) => tray.refill(&mut take),
            None => std::iter::from_fn(&mut take).map(|(position, _)| position).collect(),
        };
        consumed.into_iter().for_each(|position| ledger.remove(position));
        Ok(has_moved)
    }

    fn publish(&mut self) {
        let mut expects_more = self.intake.end.is_none();
        for station in &mut self.stations {
            station.publish(expects_more);
            expects_more |= station.held() > 0;
        }
        let Intake { position, failures, .. } = self.intake;
        self.shared.produced.store(position, Relaxed);
        self.shared.producer_failures.store(failures, Relaxed);
        let settled = self.ledger.0.keys().next().copied().unwrap_or(position);
        self.shared.progress.send_if_modified(|progress| {
            std::mem::replace(&mut progress.settled, settled) != settled
        });
    }

    fn finish(mut self, outcome: Result<(), Error>) {
        if let Err(error @ (Error::Producer(_) | Error::Unreachable { .. })) = &outcome {
            tracing::error!(pipeline = self.shared.name, error = error.to_string(), "it failed");
        }
        self.outcome = outcome;
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.intake.close();
        let accepted = std::iter::from_fn(|| self.intake.leftover());
        let mut rest: Vec<_> = accepted.map(|item| (u64::MAX, item)).collect();
        for station in &mut self.stations {
            rest = station.close(rest);
        }
        self.publish();
        if let Some(tray) = &self.tray {
            tray.close(rest.into_iter(), self.outcome.clone());
        }
        *self.shared.outcome.lock() = self.outcome.clone();
    }
}
