//! Runs one [`Service`] on one shard: it loads it, lets it take a step, and submits that step or
//! rolls it back.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use actix::Message;
use async_trait::async_trait;
use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::{sync::oneshot, time::Instant};

use super::{
    Answer, DeferredReply, DurableMessage, Handled, QueuedCall, Recipient, Service, ServiceCall,
    ShardRuntime, Transaction, Waiter, deliver, fingerprint,
};
use crate::{
    actor::{Backoff, Exit, Failure, Reason, Retries},
    codec::cbor,
    remote::{Envelope, Responder},
};

/// How long an idle service keeps the copies of its last writes in memory.
const OVERLAY_KEPT_FOR: Duration = Duration::from_secs(1);

/// The messages of one owner that are handled before the service's other work gets a turn.
const INBOX_PAGE_BYTES: usize = 32 * 1024;

#[derive(Message)]
#[rtype("()")]
pub(super) enum Input {
    Call(Arc<str>, QueuedCall),
    /// See [`ServiceHost::wake`](super::ServiceHost::wake).
    Wake(Arc<str>, oneshot::Sender<()>),
    Tick,
}

pub(super) struct ServiceDriver<S> {
    service: S,
    transaction: Transaction,
    is_loaded: bool,
    tick_retries: Retries,
}

/// A [`ServiceDriver`] of any service.
pub(super) trait AnyDriver {
    /// Says when it needs an [`Input::Tick`], if no other input comes first.
    fn process(&mut self, input: Input) -> LocalBoxFuture<'_, Option<Instant>>;
}

impl<S: Service> AnyDriver for ServiceDriver<S> {
    fn process(&mut self, input: Input) -> LocalBoxFuture<'_, Option<Instant>> {
        Box::pin(async move {
            match input {
                Input::Call(key, call) => self.call(&key, call).await,
                Input::Wake(key, done) => self.wake(key, done).await,
                Input::Tick => {}
            }
            self.tick().await
        })
    }
}

impl<S: Service> ServiceDriver<S> {
    pub(super) fn boxed(service: S, shard: Arc<ShardRuntime>) -> Box<dyn AnyDriver> {
        let tick_retries = Backoff::PATIENT.retries(shard.env().random());
        let transaction = Transaction::new(shard);
        Box::new(Self { service, transaction, is_loaded: false, tick_retries })
    }

    async fn call(&mut self, key: &Arc<str>, mut call: QueuedCall) {
        let loaded = self.load().await;
        if !call.responder.as_mut().is_some_and(Responder::begin) {
            return;
        }
        let answer = match loaded {
            Ok(()) => self.answer(key, &call.envelope).await,
            Err(failure) => Err(failure),
        };
        // If the lease ends while this waits for room, dropping `call` redirects it.
        let answer = self.end_step(answer).await;
        let responder = call.responder.take().expect("it has begun");
        match answer {
            Ok(Answer::Now { reply, .. }) => self.transaction.reply(responder, Ok(reply)),
            Ok(Answer::Later(keep)) => {
                let lease = self.transaction.lease().clone();
                keep(&mut self.service, DeferredReply::new(responder, lease));
            }
            Err(reason) => self.transaction.reply(responder, Err(reason)),
        }
    }

    async fn answer(&mut self, key: &Arc<str>, envelope: &Envelope) -> Result<Answer<S>, Failure> {
        let request =
            cbor::decode(&envelope.body).map_err(|it| Failure::NotDelivered(it.into()))?;
        let call = ServiceCall { key, request, envelope };
        let id = S::request_id(&call);
        // Format 1 recorded a hash of the call as it came, whatever the service compares now.
        let as_sent = |_: &ShardRuntime| Some(fingerprint(&envelope.name, &envelope.body));
        if let Some(id) = &id
            && let Some(reply) = self.transaction.find_duplicate(id, &as_sent)?
        {
            return Ok(Answer::Now { reply, is_final: true });
        }
        let answer = self.service.handle(call, &mut self.transaction).await?;
        if let (Some(id), Answer::Now { reply, is_final: true }) = (id, &answer) {
            self.transaction.record_reply(id, reply.clone());
        }
        Ok(answer)
    }

    async fn wake(&mut self, key: Arc<str>, done: oneshot::Sender<()>) {
        let outcome = self.handle_messages_and_timers(key).await;
        if self.end_step(outcome).await.is_ok() {
            self.transaction.release_after_commit(Waiter::Task(done));
        }
    }

    async fn handle_messages_and_timers(&mut self, key: Arc<str>) -> Result<(), Failure> {
        let owner = S::owner(key);
        deliver(self, &owner, INBOX_PAGE_BYTES).await?;
        self.load().await?;
        self.service.on_timer(&owner.key, &mut self.transaction).await
    }

    async fn tick(&mut self) -> Option<Instant> {
        let next = match self.load().await {
            Ok(()) => self.service.tick(&mut self.transaction).await,
            Err(failure) => Err(failure),
        };
        let next = match self.end_step(next).await {
            Ok(next) => {
                self.tick_retries.reset();
                next
            }
            Err(reason) => {
                let lease = self.transaction.lease();
                if lease.is_held() {
                    let service = S::ADDRESSES[0];
                    let shard = lease.shard();
                    tracing::error!(service, %shard, %reason, "a service cannot go on; its data is kept");
                }
                Some(Instant::now() + self.tick_retries.next_delay())
            }
        };
        let has_overlay = self.transaction.trim_overlay();
        next.into_iter().chain(has_overlay.then(|| Instant::now() + OVERLAY_KEPT_FOR)).min()
    }

    async fn load(&mut self) -> Result<(), Failure> {
        if !self.is_loaded {
            // An earlier instance, which has panicked, may have writes on their way.
            self.transaction.settle().await?;
            self.service.load(&mut self.transaction)?;
            self.is_loaded = true;
        }
        assert!(self.transaction.is_empty(), "a step of {} has not ended", S::KIND);
        Ok(())
    }

    /// Submits what the step did, or else rolls it back.
    async fn end_step<T>(&mut self, outcome: Result<T, Failure>) -> Result<T, Reason> {
        let outcome = match outcome {
            Ok(output) => {
                self.service.save(&mut self.transaction);
                self.transaction.submit().await.map(|()| output)
            }
            Err(failure) => Err(failure),
        };
        if outcome.is_err() && self.transaction.roll_back() {
            // The service's memory is now ahead of the log.
            self.is_loaded = false;
        }
        outcome.map_err(Failure::into_reason)
    }
}

#[async_trait(?Send)]
impl<S: Service> Recipient for ServiceDriver<S> {
    fn transaction(&mut self) -> &mut Transaction {
        &mut self.transaction
    }

    /// Each message is a step of its own, so that one which fails takes no other with it.
    async fn handle_message(&mut self, message: &DurableMessage) -> Result<Handled, Failure> {
        self.submit().await?;
        self.load().await?;
        let handling = self.service.on_message(message.clone(), &mut self.transaction);
        let handled = AssertUnwindSafe(handling).catch_unwind().await;
        let handled = handled.map_err(|panic| Exit::from_panic(&*panic));
        self.is_loaded = handled.is_ok();
        let error = match handled {
            Ok(Ok(())) => return Ok(Ok(())),
            Ok(Err(failure)) => failure.into_reason().to_string(),
            Err(exit) => format!("its handler {exit}"),
        };
        self.is_loaded &= !self.transaction.roll_back();
        Ok(Err(error))
    }

    async fn submit(&mut self) -> Result<(), Failure> {
        // The memory of a service that is not loaded is ahead of the log, and must not be saved.
        let submitted = match self.is_loaded {
            true => self.end_step(Ok(())).await.map_err(Failure::NotDelivered),
            false => self.transaction.submit().await,
        };
        submitted.inspect_err(|_| _ = self.transaction.roll_back())
    }
}
