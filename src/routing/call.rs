//! One routed call: its attempts, and when another is safe.

use std::{
    any::Any,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    Health, NEWS_DELAY,
    choice::{self, Seat},
    router::{Obstacle, Routes},
};
use crate::{
    actor::{Backoff, Exit, Failure, Reason, Route, Telling},
    remote::{Dispatch, Remotes},
};

/// For a call that finds no seat, or has been refused at all of them.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(100));

/// How often an ask without an answer looks at the health of its seat.
const RECHECK: Duration = Duration::from_millis(100);

/// A message that makes handlers panic is not taken round the whole cluster.
const PANICS_MAX: u32 = 3;

/// What a routed address points to.
pub(super) struct Entrance {
    pub(super) routes: Arc<Routes>,
    pub(super) encode: fn(&Remotes, &dyn Any) -> Result<Dispatch, Reason>,
}

struct Call {
    routes: Arc<Routes>,
    dispatch: Dispatch,
    key: Option<String>,
    is_repeatable: bool,
    /// The seats that have failed it since it last waited.
    tried: Vec<Seat>,
    /// How the latest attempt ended.
    setback: Option<Failure>,
    may_have_run: bool,
    panics: u32,
    waits: u32,
}

impl Entrance {
    fn call(&self, message: &dyn Any) -> Result<Call, Reason> {
        let routes = self.routes.clone();
        routes.counters.calls.fetch_add(1, Relaxed);
        Ok(Call {
            dispatch: (self.encode)(&routes.core.remotes, message)?,
            key: routes.terms.key_of(message),
            is_repeatable: routes.terms.is_repeatable(message),
            routes,
            tried: Vec::new(),
            setback: None,
            may_have_run: false,
            panics: 0,
            waits: 0,
        })
    }
}

impl Route for Entrance {
    fn try_tell(&self, message: &dyn Any) -> Result<(), Reason> {
        let told = self.call(message).and_then(|mut call| call.try_tell());
        told.inspect_err(|_| _ = self.routes.counters.failed.fetch_add(1, Relaxed))
    }

    fn tell(&self, message: &dyn Any) -> Telling<'_> {
        let routes = self.routes.clone();
        let call = self.call(message);
        Telling::Right(Box::pin(async move {
            let told = async { call?.tell(routes.core.remotes.deadline(None)).await };
            told.await.inspect_err(|_| _ = routes.counters.failed.fetch_add(1, Relaxed))
        }))
    }

    fn ask(
        &self,
        message: &dyn Any,
        timeout: Option<Duration>,
    ) -> BoxFuture<'static, Result<Box<dyn Any + Send>, Failure>> {
        let routes = self.routes.clone();
        let call = self.call(message);
        Box::pin(async move {
            let deadline = routes.core.remotes.deadline(timeout);
            let asked = async { call.map_err(Failure::NotDelivered)?.ask(deadline).await };
            asked.await.inspect_err(|_| _ = routes.counters.failed.fetch_add(1, Relaxed))
        })
    }

    /// Pools come and go behind a route, which ends only with its own node.
    fn watch(&self) -> BoxFuture<'static, Exit> {
        let stopped = self.routes.core.stopped.clone();
        Box::pin(async move {
            stopped.cancelled().await;
            Exit::Normal
        })
    }

    fn describe(&self) -> String {
        self.routes.describe()
    }
}

impl Call {
    fn try_tell(&mut self) -> Result<(), Reason> {
        loop {
            match self.routes.seat(self.key.as_deref(), &self.tried) {
                Ok(seat) if self.tell_at(&seat) => return Ok(()),
                Ok(_) => {}
                Err(Obstacle::Stopped) => return Err(Reason::Stopped),
                Err(Obstacle::Nowhere(reason) | Obstacle::Passing(reason, _)) => {
                    return Err(reason);
                }
                Err(Obstacle::Exhausted) => return Err(self.last_reason()),
            }
        }
    }

    async fn tell(mut self, deadline: Instant) -> Result<(), Reason> {
        loop {
            let seat = self.next_seat(deadline).await?;
            if self.tell_at(&seat) {
                return Ok(());
            }
        }
    }

    fn tell_at(&mut self, seat: &Seat) -> bool {
        self.count_attempt();
        match self.dispatch.tell(&seat.node, &seat.pool) {
            Ok(()) => {
                self.routes.core.table.told(seat);
                true
            }
            Err(reason) => {
                self.tried.push(seat.clone());
                self.setback = Some(Failure::NotDelivered(reason));
                false
            }
        }
    }

    async fn ask(mut self, deadline: Instant) -> Result<Box<dyn Any + Send>, Failure> {
        let reason = loop {
            let seat = match self.next_seat(deadline).await {
                Ok(seat) => seat,
                Err(reason) => break reason,
            };
            let failure = match self.ask_at(&seat, deadline).await {
                Ok(reply) => return self.dispatch.decode(&reply),
                Err(failure) => failure,
            };
            self.may_have_run |= matches!(failure, Failure::OutcomeUnknown(_));
            self.panics += u32::from(failure == Failure::OutcomeUnknown(Reason::Panicked));
            if !may_try_again(&failure, self.is_repeatable && self.panics < PANICS_MAX)
                || Instant::now() >= deadline
            {
                break failure.into_reason();
            }
            self.tried.push(seat);
            self.setback = Some(failure);
        };
        Err(if self.may_have_run {
            Failure::OutcomeUnknown(reason)
        } else {
            Failure::NotDelivered(reason)
        })
    }

    async fn ask_at(&self, seat: &Seat, deadline: Instant) -> Result<Bytes, Failure> {
        self.count_attempt();
        let _occupancy = self.routes.core.table.occupy(seat);
        let pending = self.dispatch.ask(&seat.node, &seat.pool, deadline);
        let mut pending = pending.map_err(Failure::NotDelivered)?;
        loop {
            let again = deadline.min(Instant::now() + RECHECK);
            if let Ok(answer) = timeout_at(again, pending.answer()).await {
                return answer;
            }
            if again == deadline {
                return pending.abandon();
            }
            let all = self.routes.candidates();
            let eligible = choice::eligible(&all);
            if eligible.iter().any(|it| it.seat == *seat) {
                continue;
            }
            if let Some(withdrawn) = pending.withdraw() {
                return Err(withdrawn);
            }
            // A pool that is only leaving, or failing a check, still finishes its jobs.
            let health = all.iter().find(|it| it.seat == *seat).map(|it| &it.health);
            let is_hopeless = matches!(health, Some(Health::Unreachable | Health::Wedged));
            if is_hopeless && self.is_repeatable && !eligible.is_empty() {
                return pending.abandon();
            }
        }
    }

    async fn next_seat(&mut self, deadline: Instant) -> Result<Seat, Reason> {
        let mut nowhere_since = None;
        loop {
            let (reason, lookup) = match self.routes.seat(self.key.as_deref(), &self.tried) {
                Ok(seat) => return Ok(seat),
                Err(Obstacle::Stopped) => return Err(Reason::Stopped),
                Err(Obstacle::Nowhere(reason)) => {
                    if nowhere_since.get_or_insert_with(Instant::now).elapsed() >= NEWS_DELAY {
                        return Err(reason);
                    }
                    (reason, None)
                }
                Err(Obstacle::Passing(reason, lookup)) => (reason, lookup),
                Err(Obstacle::Exhausted) => (self.last_reason(), None),
            };
            self.tried.clear();
            if let Some(mut lookup) = lookup {
                let _ = timeout_at(deadline, lookup.changed()).await;
            } else {
                let random = self.routes.core.remotes.actors().env().random();
                sleep_until(deadline.min(Instant::now() + BACKOFF.delay(self.waits, random))).await;
                self.waits = self.waits.saturating_add(1);
            }
            if Instant::now() >= deadline {
                return Err(reason);
            }
        }
    }

    fn last_reason(&self) -> Reason {
        self.setback.clone().map_or(Reason::Timeout, Failure::into_reason)
    }

    fn count_attempt(&self) {
        let counters = &self.routes.counters;
        match self.setback {
            Some(Failure::NotDelivered(_)) => _ = counters.failovers.fetch_add(1, Relaxed),
            Some(Failure::OutcomeUnknown(_)) => _ = counters.repeats.fetch_add(1, Relaxed),
            None => {}
        }
    }
}

fn may_try_again(failure: &Failure, may_repeat: bool) -> bool {
    use Failure::{NotDelivered, OutcomeUnknown};
    match failure {
        // The fault is the message's or the reply's own, and would be the same anywhere.
        NotDelivered(Reason::Encoding(_) | Reason::TooLarge)
        | OutcomeUnknown(Reason::Encoding(_) | Reason::TooLarge) => false,
        NotDelivered(_) => true,
        OutcomeUnknown(_) => may_repeat,
    }
}
