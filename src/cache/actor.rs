//! The actor that takes a shard's operations, or a share of them, on the node that leads it.

use std::{sync::Arc, time::Duration};

use actix::{Actor, AsyncContext, Context, Handler, Message, MessageResult, WrapFuture};
use tokio::sync::watch;

use super::operation::{Call, Led, Outcome};

/// Values that were stored before compression was on are compressed in steps of this size, each
/// about a millisecond of work…
const STEP_BYTES: usize = 256 * 1024;

/// …and this far apart, so that callers and replicas keep up.
const STEP_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct Part {
    led: Arc<Led>,
    /// Closes when the parts that this one replaces have handled all that they were given.
    predecessors: Option<watch::Receiver<()>>,
    is_compressing: bool,
}

/// There are values to compress.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Compress;

impl Part {
    pub(super) fn new(led: Arc<Led>, predecessors: Option<watch::Receiver<()>>) -> Self {
        Self { led, predecessors, is_compressing: false }
    }

    fn compress(&mut self, ctx: &mut Context<Self>) {
        self.is_compressing = self.led.compress_some(STEP_BYTES);
        if self.is_compressing {
            ctx.run_later(STEP_INTERVAL, Self::compress);
        }
    }
}

impl Actor for Part {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if let Some(mut predecessors) = self.predecessors.take() {
            let done = async move { while predecessors.changed().await.is_ok() {} };
            ctx.wait(done.into_actor(self));
        }
    }
}

impl Handler<Call> for Part {
    type Result = MessageResult<Call>;

    fn handle(&mut self, call: Call, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.led.apply(call.1, call.2).unwrap_or(Outcome::Moved))
    }
}

impl Handler<Compress> for Part {
    type Result = ();

    fn handle(&mut self, _: Compress, ctx: &mut Context<Self>) {
        if !self.is_compressing {
            self.compress(ctx);
        }
    }
}
