//! One routed call: its attempts, and when another is safe.

use std::{any::Any, sync::atomic::Ordering::Relaxed, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    Health,
    choice::{self, PoolId},
    selection::{NoPool, RouterState},
    wire::REPORT_DELAY,
};
use crate::{
    actor::{Backoff, Exit, Failure, Reason, Retries, Route, TellFuture},
    remote::PreparedCall,
};

/// How often an ask without an answer looks at the health of its pool.
const HEALTH_RECHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A message that makes handlers panic is not taken round the whole cluster.
const PANICS_MAX: u32 = 3;

struct RoutedCall<'a> {
    router: &'a RouterState,
    prepared: PreparedCall,
    key: Option<String>,
    is_repeatable: bool,
    /// The pools that have failed it since it last waited.
    tried: Vec<PoolId>,
    /// How the latest attempt ended.
    last_failure: Option<Failure>,
    may_have_run: bool,
    panics: u32,
    /// Made for the first wait.
    retries: Option<Retries>,
}

impl RouterState {
    fn count_failure<T, E>(&self, result: Result<T, E>) -> Result<T, E> {
        if result.is_err() {
            self.counters.failed.fetch_add(1, Relaxed);
        }
        result
    }

    fn call(&self, message: &dyn Any) -> Result<RoutedCall<'_>, Reason> {
        self.counters.calls.fetch_add(1, Relaxed);
        Ok(RoutedCall {
            prepared: (self.encode)(&self.node.remotes, message)?,
            key: self.rules.key_of(message),
            is_repeatable: self.rules.is_repeatable(message),
            router: self,
            tried: Vec::new(),
            last_failure: None,
            may_have_run: false,
            panics: 0,
            retries: None,
        })
    }
}

impl Route for RouterState {
    fn try_tell(&self, message: &dyn Any) -> Result<(), Reason> {
        self.count_failure(self.call(message).and_then(|mut call| call.try_tell()))
    }

    fn tell(&self, message: &dyn Any) -> TellFuture<'_> {
        let call = self.call(message);
        TellFuture::Right(Box::pin(async move {
            let told = async { call?.tell(self.node.remotes.deadline(None)).await };
            self.count_failure(told.await)
        }))
    }

    fn ask(
        &self,
        message: &dyn Any,
        timeout: Option<Duration>,
    ) -> BoxFuture<'_, Result<Box<dyn Any + Send>, Failure>> {
        let call = self.call(message);
        Box::pin(async move {
            let deadline = self.node.remotes.deadline(timeout);
            let asked = async { call.map_err(Failure::NotDelivered)?.ask(deadline).await };
            self.count_failure(asked.await)
        })
    }

    /// Pools come and go behind a route, which ends only with its own node.
    fn watch(&self) -> BoxFuture<'static, Exit> {
        let stopped = self.node.stopped.clone();
        Box::pin(async move {
            stopped.cancelled().await;
            Exit::Normal
        })
    }

    fn describe(&self) -> String {
        format!("the route to {:?}", self.rules.pools[0])
    }
}

impl RoutedCall<'_> {
    fn try_tell(&mut self) -> Result<(), Reason> {
        loop {
            match self.router.select(self.key.as_deref(), &self.tried) {
                Ok(pool_id) if self.tell_at(&pool_id) => return Ok(()),
                Ok(_) => {}
                Err(NoPool::Stopped) => return Err(Reason::Stopped),
                Err(NoPool::Unknown(reason) | NoPool::Unavailable(reason, _)) => {
                    return Err(reason);
                }
                Err(NoPool::Exhausted) => return Err(self.last_reason()),
            }
        }
    }

    async fn tell(mut self, deadline: Instant) -> Result<(), Reason> {
        loop {
            let pool_id = self.next_pool(deadline).await?;
            if self.tell_at(&pool_id) {
                return Ok(());
            }
        }
    }

    fn tell_at(&mut self, pool_id: &PoolId) -> bool {
        self.count_attempt();
        match self.prepared.tell(&pool_id.node, &pool_id.pool) {
            Ok(()) => {
                self.router.node.table.count_tell(pool_id);
                true
            }
            Err(reason) => {
                self.tried.push(pool_id.clone());
                self.last_failure = Some(Failure::NotDelivered(reason));
                false
            }
        }
    }

    async fn ask(mut self, deadline: Instant) -> Result<Box<dyn Any + Send>, Failure> {
        let reason = loop {
            let pool_id = match self.next_pool(deadline).await {
                Ok(pool_id) => pool_id,
                Err(reason) => break reason,
            };
            let failure = match self.ask_at(&pool_id, deadline).await {
                Ok(reply) => return self.prepared.decode(&reply),
                Err(failure) => failure,
            };
            self.may_have_run |= matches!(failure, Failure::OutcomeUnknown(_));
            self.panics += u32::from(failure == Failure::OutcomeUnknown(Reason::Panicked));
            if !may_try_again(&failure, self.is_repeatable && self.panics < PANICS_MAX)
                || Instant::now() >= deadline
            {
                break failure.into_reason();
            }
            self.tried.push(pool_id);
            self.last_failure = Some(failure);
        };
        Err(if self.may_have_run {
            Failure::OutcomeUnknown(reason)
        } else {
            Failure::NotDelivered(reason)
        })
    }

    async fn ask_at(&self, pool_id: &PoolId, deadline: Instant) -> Result<Bytes, Failure> {
        self.count_attempt();
        let _counted = self.router.node.table.count_ask(pool_id);
        let pending = self.prepared.ask(&pool_id.node, &pool_id.pool, deadline);
        let mut pending = pending.map_err(Failure::NotDelivered)?;
        loop {
            let again = deadline.min(Instant::now() + HEALTH_RECHECK_INTERVAL);
            if let Ok(answer) = timeout_at(again, pending.answer()).await {
                return answer;
            }
            if again == deadline {
                return pending.abandon();
            }
            let all = self.router.candidates();
            let eligible = choice::eligible(&all);
            if eligible.iter().any(|it| it.pool_id == *pool_id) {
                continue;
            }
            if let Some(withdrawn) = pending.withdraw() {
                return Err(withdrawn);
            }
            // A pool that is only leaving, or failing a check, still finishes its jobs.
            let health = all.iter().find(|it| it.pool_id == *pool_id).map(|it| &it.health);
            let is_hopeless = matches!(health, Some(Health::Unreachable | Health::Wedged));
            if is_hopeless && self.is_repeatable && !eligible.is_empty() {
                return pending.abandon();
            }
        }
    }

    async fn next_pool(&mut self, deadline: Instant) -> Result<PoolId, Reason> {
        let mut unknown_since = None;
        loop {
            let (reason, lookup) = match self.router.select(self.key.as_deref(), &self.tried) {
                Ok(pool_id) => return Ok(pool_id),
                Err(NoPool::Stopped) => return Err(Reason::Stopped),
                Err(NoPool::Unknown(reason)) => {
                    if unknown_since.get_or_insert_with(Instant::now).elapsed() >= REPORT_DELAY {
                        return Err(reason);
                    }
                    (reason, None)
                }
                Err(NoPool::Unavailable(reason, lookup)) => (reason, lookup),
                Err(NoPool::Exhausted) => (self.last_reason(), None),
            };
            self.tried.clear();
            if let Some(mut lookup) = lookup {
                let _ = timeout_at(deadline, lookup.changed()).await;
            } else {
                let env = self.router.node.remotes.actors().env();
                let retries =
                    self.retries.get_or_insert_with(|| Backoff::BRIEF.retries(env.random()));
                sleep_until(deadline.min(Instant::now() + retries.next_delay())).await;
            }
            if Instant::now() >= deadline {
                return Err(reason);
            }
        }
    }

    fn last_reason(&self) -> Reason {
        self.last_failure.clone().map_or(Reason::Timeout, Failure::into_reason)
    }

    fn count_attempt(&self) {
        let counters = &self.router.counters;
        match self.last_failure {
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
