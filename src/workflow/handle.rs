//! An application's handle to one workflow.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use serde::{Serialize, de::DeserializeOwned};

use super::{
    Description, Error, History, Query, Signal, Workflow, Workflows, machine::StepOutcome,
    payload::Payload, untyped_handle::UntypedHandle,
};
use crate::{actor::Reason, codec::value::Decode};

/// How long a start waits for the end. It must still have time to be answered if it is sent again.
const START_WAIT: Duration = Duration::from_secs(2);

/// One workflow, which need not exist yet. Clones are cheap.
#[must_use]
pub struct Handle<I, O> {
    /// Or why there can be no such workflow.
    target: Result<UntypedHandle, Arc<dyn Fn() -> Error + Send + Sync>>,
    decode: Decode<I>,
    types: PhantomData<fn(I) -> O>,
}

impl Workflows {
    /// The workflow of this type and id. An id has 1 to 512 bytes.
    pub fn workflow<I, O>(&self, workflow: Workflow<I, O>, id: &str) -> Handle<I, O> {
        let target = self.target(workflow.name, id).map_err(|error| {
            let is_unknown = matches!(error, Error::Unknown(_));
            let cause = error.to_string();
            let kind = if is_unknown { Error::Unknown } else { Error::Invalid };
            Arc::new(move || kind(cause.clone())) as Arc<dyn Fn() -> Error + Send + Sync>
        });
        Handle { target, decode: workflow.decode, types: PhantomData }
    }
}

impl<I, O> Handle<I, O> {
    /// The same workflow, for one call under an idempotency key of up to 1,024 bytes. Sent again
    /// under that key, the call gets its first answer and is not applied again.
    pub fn keyed(&self, key: &str) -> Self {
        Self { target: self.target.clone().map(|it| it.keyed(Some(key))), ..*self }
    }

    /// Starts the workflow. When this returns, that is on the disks of a majority.
    ///
    /// # Errors
    /// [`Error::AlreadyStarted`] if the id is taken.
    pub async fn start(&self, input: &I) -> Result<(), Error>
    where
        I: Serialize,
    {
        self.start_and_wait(input, Duration::ZERO).await.map(drop)
    }

    /// Starts the workflow, and waits for its result. Under [`keyed`](Self::keyed), a repeat with the
    /// same input waits for that result too.
    ///
    /// # Errors
    /// As for [`start`](Self::start) and [`result`](Self::result).
    pub async fn run(&self, input: &I) -> Result<O, Error>
    where
        I: Serialize,
        O: DeserializeOwned,
    {
        let target = self.target()?;
        // The first answer under a key is stored, so it cannot wait for the end.
        let wait = if target.idempotency_key.is_some() { Duration::ZERO } else { START_WAIT };
        match self.start_and_wait(input, wait).await? {
            Some(outcome) => decoded(&outcome.map_err(Error::Failed)?),
            None => self.result().await,
        }
    }

    /// Waits for the workflow's end, through failovers and for however long that takes. A blocked
    /// workflow has not ended; [`describe`](Self::describe) says why it does not go on.
    ///
    /// # Errors
    /// [`Error::Failed`] if it failed, or was cancelled or terminated.
    pub async fn result(&self) -> Result<O, Error>
    where
        O: DeserializeOwned,
    {
        decoded(&self.target()?.outcome().await?.map_err(Error::Failed)?)
    }

    /// Sends a signal. When this returns it is durable, and it is kept until the code takes it.
    ///
    /// # Errors
    /// If the workflow does not exist, has ended, or has too many signals waiting.
    pub async fn signal<T: Serialize>(&self, signal: Signal<T>, value: &T) -> Result<(), Error> {
        let target = self.target()?;
        let value = encoded("the signal", value, signal.decode)?;
        let sent = target.signal(signal.name, value.clone(), None).await;
        match if_key_reused(&sent, || value.to_compact(signal.decode)) {
            Some(value) => target.signal(signal.name, value, None).await.map(drop),
            None => sent.map(drop),
        }
    }

    /// Sends a signal, and in the same entry starts the workflow if there is none. The result says
    /// whether it did start it.
    ///
    /// # Errors
    /// If the workflow has ended, or has too many signals waiting.
    pub async fn signal_with_start<T: Serialize>(
        &self,
        signal: Signal<T>,
        value: &T,
        input: &I,
    ) -> Result<bool, Error>
    where
        I: Serialize,
    {
        let value = encoded("the signal", value, signal.decode)?;
        let input = encoded("the input", input, self.decode)?;
        let target = self.target()?;
        let sent = target.signal(signal.name, value.clone(), Some(input.clone())).await;
        let compact = || value.to_compact(signal.decode).zip(input.to_compact(self.decode));
        match if_key_reused(&sent, compact) {
            Some((value, input)) => target.signal(signal.name, value, Some(input)).await,
            None => sent,
        }
    }

    /// Asks the workflow's code. The answer shows every signal that the code could take before
    /// this call.
    ///
    /// # Errors
    /// If the workflow does not exist, is blocked, or has no handler for the query.
    pub async fn query<A: Serialize, R: DeserializeOwned>(
        &self,
        query: Query<A, R>,
        argument: &A,
    ) -> Result<R, Error> {
        let argument = Payload::unchecked("the argument", argument).map_err(Error::unsent)?;
        decoded(&self.target()?.query(query.name, argument).await?)
    }

    /// Where it stands.
    ///
    /// # Errors
    /// If it does not exist.
    pub async fn describe(&self) -> Result<Description, Error> {
        self.target()?.describe(Duration::ZERO).await
    }

    /// The history of its present run.
    ///
    /// # Errors
    /// If it does not exist.
    pub async fn history(&self) -> Result<History, Error> {
        self.target()?.history().await
    }

    /// Asks it to cancel. Its code sees that as an error, and its sagas are undone.
    ///
    /// # Errors
    /// If it does not exist, or has ended.
    pub async fn cancel(&self) -> Result<(), Error> {
        self.target()?.cancel().await
    }

    /// Ends it at once, without running its code or its compensations. Its activities are dropped,
    /// and its children are asked to cancel.
    ///
    /// # Errors
    /// If it does not exist, or has ended.
    pub async fn terminate(&self, reason: &str) -> Result<(), Error> {
        self.target()?.terminate(reason).await
    }

    /// Runs its failed compensations again, and tries its code again if it is blocked. The result
    /// is the number of those compensations.
    ///
    /// # Errors
    /// If it does not exist.
    pub async fn retry(&self) -> Result<usize, Error> {
        self.target()?.retry().await
    }

    /// Gives up its failed compensations, so that it is no longer kept for them. The result is
    /// their number.
    ///
    /// # Errors
    /// If it does not exist.
    pub async fn dismiss_compensations(&self) -> Result<usize, Error> {
        self.target()?.dismiss().await
    }

    async fn start_and_wait(&self, input: &I, wait: Duration) -> Result<Option<StepOutcome>, Error>
    where
        I: Serialize,
    {
        let target = self.target()?;
        let input = encoded("the input", input, self.decode)?;
        let started = target.start(input.clone(), wait).await;
        match if_key_reused(&started, || input.to_compact(self.decode)) {
            Some(input) => target.start(input, wait).await,
            None => started,
        }
    }

    fn target(&self) -> Result<&UntypedHandle, Error> {
        self.target.as_ref().map_err(|error| error())
    }
}

fn encoded<T: Serialize>(what: &str, value: &T, decode: Decode<T>) -> Result<Payload, Error> {
    Payload::of(what, value, decode).map_err(Error::unsent)
}

/// Format 1 may have recorded the key for this very call, which is then sent again in its encoding.
fn if_key_reused<T, C>(sent: &Result<T, Error>, compact: impl FnOnce() -> Option<C>) -> Option<C> {
    matches!(sent, Err(Error::Call(it)) if *it.reason() == Reason::KeyReused).then(compact)?
}

fn decoded<T: DeserializeOwned>(payload: &Payload) -> Result<T, Error> {
    payload.decode().map_err(|why| Error::Invalid(format!("cannot read the result: {why}")))
}

impl<I, O> Clone for Handle<I, O> {
    fn clone(&self) -> Self {
        Self { target: self.target.clone(), ..*self }
    }
}

impl<I, O> fmt::Debug for Handle<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.target().map(|it| &it.key)).finish()
    }
}
