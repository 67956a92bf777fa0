//! The actor that runs a pool's health check.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use actix::Message;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::health::Check;
use crate::actor::{Actors, Address, Async, AsyncActor, AsyncHandler, Ctx, Exit, SpawnError, Spec};

/// Together, with the monitor's interval, these two let a failed check show within two seconds.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(1);

/// A check that blocks its scheduler, or waits on a blocked one, cannot time itself out.
const STALE_AFTER: Duration = Duration::from_millis(1600);

/// A cause travels in every report.
const CAUSE_CHARS_MAX: usize = 200;

type LatestResult = Arc<Mutex<(Instant, Result<(), String>)>>;

/// A check that runs until this is dropped.
pub(super) struct RunningCheck {
    actor: Address<Async<CheckActor>>,
    latest: LatestResult,
}

impl RunningCheck {
    /// Returns when the check has run once.
    pub(super) async fn start(actors: &Actors, check: Check) -> Result<Self, SpawnError> {
        let latest = Arc::new(Mutex::new((Instant::now(), Ok(()))));
        let actor = CheckActor { check, latest: latest.clone() };
        let actor = actors.spawn(Spec::unnamed(move || Async::new(actor.clone()))).await?;
        Ok(Self { actor, latest })
    }

    pub(super) fn failure(&self, now: Instant) -> Option<String> {
        let (at, outcome) = self.latest.lock().clone();
        outcome.err().or_else(|| (now - at > STALE_AFTER).then(|| "it is not being run".into()))
    }
}

impl Drop for RunningCheck {
    fn drop(&mut self) {
        self.actor.stop();
    }
}

#[derive(Clone)]
struct CheckActor {
    check: Check,
    latest: LatestResult,
}

#[derive(Message)]
#[rtype("()")]
struct RunCheck;

impl AsyncActor for CheckActor {
    async fn started(&mut self, ctx: &mut Ctx<Self>) {
        self.handle(RunCheck, ctx).await;
        ctx.every(CHECK_INTERVAL, || RunCheck);
    }
}

impl AsyncHandler<RunCheck> for CheckActor {
    async fn handle(&mut self, _: RunCheck, _: &mut Ctx<Self>) {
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
