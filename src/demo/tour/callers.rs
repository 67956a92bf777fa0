//! Load: callers that each make their next call when the last one is answered.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use super::cluster::Error;
use crate::actor::CallError;

/// Dropping it ends the load.
#[derive(Default)]
pub(super) struct Callers {
    tasks: JoinSet<Result<(), Error>>,
    stop: CancellationToken,
    totals: Arc<Mutex<CallTotals>>,
}

#[derive(Default, Clone, Copy)]
pub(super) struct CallTotals {
    pub(super) calls: u32,
    waited: Duration,
}

impl CallTotals {
    /// The mean time of the calls since `earlier`.
    pub(super) fn mean_ms_since(self, earlier: Self) -> u128 {
        ((self.waited - earlier.waited) / (self.calls - earlier.calls).max(1)).as_millis()
    }
}

impl Callers {
    pub(super) fn add<F, R, M>(&mut self, call: impl Fn() -> F + Send + 'static)
    where
        F: Future<Output = Result<R, CallError<M>>> + Send,
    {
        let stop = self.stop.clone();
        let totals = self.totals.clone();
        self.tasks.spawn(async move {
            while !stop.is_cancelled() {
                let start = Instant::now();
                call().await.map_err(|error| format!("a call failed: {error}"))?;
                let mut totals = totals.lock();
                totals.calls += 1;
                totals.waited += start.elapsed();
            }
            Ok(())
        });
    }

    pub(super) fn totals(&self) -> CallTotals {
        *self.totals.lock()
    }

    /// Waits for the calls under way. Fails if any call ever did.
    pub(super) async fn finish(mut self) -> Result<CallTotals, Error> {
        self.stop.cancel();
        while let Some(ended) = self.tasks.join_next().await {
            ended??;
        }
        Ok(self.totals())
    }
}
