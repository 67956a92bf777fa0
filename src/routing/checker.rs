//! The actor that runs a pool's health check.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use actix::Message;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::health::Check;
use crate::actor::{Actors, Address, Async, AsyncActor, AsyncHandler, Ctx, Exit, SpawnError, Spec};

/// Together, with a tick of the monitor, these two stay under two seconds.
const EVERY: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(1);

/// A check that blocks its scheduler, or waits on a blocked one, cannot time itself out.
const STALE_AFTER: Duration = Duration::from_millis(1600);

/// A cause travels in every report.
const CAUSE_CHARS_MAX: usize = 200;

type Latest = Arc<Mutex<(Instant, Result<(), String>)>>;

/// A check that runs until this is dropped.
pub(super) struct Checking {
    checker: Address<Async<Checker>>,
    latest: Latest,
}

impl Checking {
    /// Returns when the check has run once.
    pub(super) async fn start(actors: &Actors, check: Check) -> Result<Self, SpawnError> {
        let latest = Arc::new(Mutex::new((Instant::now(), Ok(()))));
        let checker = Checker { check, latest: latest.clone() };
        let checker = actors.spawn(Spec::unnamed(move || Async::new(checker.clone()))).await?;
        Ok(Self { checker, latest })
    }

    pub(super) fn failure(&self, now: Instant) -> Option<String> {
        let (at, outcome) = self.latest.lock().clone();
        outcome.err().or_else(|| (now - at > STALE_AFTER).then(|| "it is not being run".into()))
    }
}

impl Drop for Checking {
    fn drop(&mut self) {
        self.checker.stop();
    }
}

#[derive(Clone)]
struct Checker {
    check: Check,
    latest: Latest,
}

#[derive(Message)]
#[rtype("()")]
struct Run;

impl AsyncActor for Checker {
    async fn started(&mut self, ctx: &mut Ctx<Self>) {
        self.handle(Run, ctx).await;
        ctx.every(EVERY, || Run);
    }
}

impl AsyncHandler<Run> for Checker {
    async fn handle(&mut self, _: Run, _: &mut Ctx<Self>) {
        let outcome = match timeout(TIMEOUT, AssertUnwindSafe((self.check)()).catch_unwind()).await
        {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(panic)) => Err(format!("it {}", Exit::from_panic(&*panic))),
            Err(_) => Err(format!("it took longer than {TIMEOUT:?}")),
        };
        let outcome = outcome.map_err(|cause| cause.chars().take(CAUSE_CHARS_MAX).collect());
        *self.latest.lock() = (Instant::now(), outcome);
    }
}
