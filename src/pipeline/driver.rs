//! The actor that moves a pipeline's items from stage to stage, as far as each has demand.

use std::{
    future::poll_fn,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{self, Poll},
};

use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context, fut::wrap_future};

use super::{
    Error,
    handle::PipelineState,
    outlet::OutletBuffer,
    running_producer::RunningProducer,
    running_stage::{RunningStage, Unsettled},
};

/// Passes over the stages in one turn. A turn must end even if the producer is always ready.
const PASSES_PER_TURN: usize = 4;

/// However it ends, its drop hands back the items that it holds.
pub(super) struct Driver {
    pub(super) shared: Arc<PipelineState>,
    pub(super) producer: RunningProducer,
    /// At least one.
    pub(super) stages: Vec<RunningStage>,
    /// `None` if the last stage is the consumer.
    pub(super) outlet_buffer: Option<Arc<OutletBuffer>>,
    pub(super) unsettled: Unsettled,
}

/// Runs a [`Driver`], and ends with it.
pub(super) struct DriverActor(pub(super) Option<Driver>);

impl Actor for DriverActor {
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
            self.producer.close();
        }
        for _ in 0..PASSES_PER_TURN {
            has_moved = has_moved && self.pass(cx)?;
        }
        self.publish();
        match &self.producer.end {
            Some(end) if self.unsettled.0.is_empty() => {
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
        let Self { producer, stages, outlet_buffer, unsettled, .. } = self;
        let mut has_moved = false;
        let mut before: Option<&mut RunningStage> = None;
        for stage in stages {
            while stage.has_demand() {
                let next = match &mut before {
                    Some(before) => before.take(),
                    None => producer.next(cx),
                };
                let Some((position, item)) = next else { break };
                if before.is_none() {
                    unsettled.add(position, 1);
                }
                stage.accept(position, item);
                has_moved = true;
            }
            has_moved |= stage.advance(cx, unsettled)?;
            before = Some(stage);
        }
        let last = before.expect("a pipeline has a stage");
        let mut take = || last.take().inspect(|_| has_moved = true);
        let consumed = match outlet_buffer {
            Some(outlet_buffer) => outlet_buffer.refill(&mut take),
            None => std::iter::from_fn(&mut take).map(|(position, _)| position).collect(),
        };
        consumed.into_iter().for_each(|position| unsettled.remove(position));
        Ok(has_moved)
    }

    fn publish(&mut self) {
        let mut expects_more = self.producer.end.is_none();
        for stage in &mut self.stages {
            stage.publish(expects_more);
            expects_more |= stage.held() > 0;
        }
        let position = self.producer.source.position;
        self.shared.produced.store(position, Relaxed);
        self.shared.producer_failures.store(self.producer.failures, Relaxed);
        let settled = self.unsettled.0.keys().next().copied().unwrap_or(position);
        self.shared.progress.send_if_modified(|progress| {
            std::mem::replace(&mut progress.settled, settled) != settled
        });
    }

    fn finish(self, outcome: Result<(), Error>) {
        if let Err(error @ (Error::Producer(_) | Error::Unreachable { .. })) = &outcome {
            tracing::error!(pipeline = self.shared.name, error = error.to_string(), "it failed");
        }
        *self.shared.outcome.lock() = outcome;
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.producer.close();
        // What an inlet still held has no position yet. The first stage only rejects it.
        let accepted = std::iter::from_fn(|| self.producer.leftover());
        let mut rest: Vec<_> = accepted.map(|item| (u64::MAX, item)).collect();
        for stage in &mut self.stages {
            rest = stage.close(rest);
        }
        self.publish();
        if let Some(outlet_buffer) = &self.outlet_buffer {
            let outcome = self.shared.outcome.lock().clone();
            outlet_buffer.close(rest.into_iter(), outcome);
        }
    }
}
