//! The first failure of a store, after which nothing that it holds may be relied on.

use std::{
    path::Path,
    sync::{Arc, OnceLock},
};

use tokio_util::sync::CancellationToken;

use super::{Error, error::Cause};

/// Set by whichever thread first fails to read or write, and never cleared. From then on every read
/// and write fails with that cause, no lease is held, and the node stops.
pub(crate) struct FirstFailure {
    folder: Arc<Path>,
    cause: OnceLock<Cause>,
    has_failed: CancellationToken,
    record: OnceLock<OnFailure>,
}

type OnFailure = Box<dyn Fn(&Cause) + Send + Sync>;

impl FirstFailure {
    pub(crate) fn new(folder: &Path) -> Arc<Self> {
        let folder = folder.into();
        Arc::new(Self {
            folder,
            cause: OnceLock::new(),
            has_failed: CancellationToken::new(),
            record: OnceLock::new(),
        })
    }

    /// Has `record` called with the first cause, at once and on the thread that met it.
    pub(super) fn record_with(&self, record: impl Fn(&Cause) + Send + Sync + 'static) {
        let _ = self.record.set(Box::new(record));
    }

    pub(super) fn record(&self) {
        if let Some((record, cause)) = self.record.get().zip(self.cause.get()) {
            record(cause);
        }
    }

    /// Returns the first cause, which may be an earlier one than this.
    pub(crate) fn set(&self, cause: Cause) -> Cause {
        if self.cause.set(cause).is_ok() {
            self.record();
            self.has_failed.cancel();
        }
        self.check().expect_err("it has just been set")
    }

    #[inline]
    pub(crate) fn is_set(&self) -> bool {
        self.cause.get().is_some()
    }

    pub(crate) fn check(&self) -> Result<(), Cause> {
        self.cause.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Names the folder.
    pub(crate) fn error(&self, cause: Cause) -> Error {
        Error::new(&self.folder, cause)
    }

    /// Runs `work` until it ends or the store fails.
    pub(crate) async fn interrupt<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        tokio::select! {
            biased;
            () = self.has_failed.cancelled() => {
                Err(self.error(self.check().expect_err("the cause is set first")))
            }
            output = work => Ok(output),
        }
    }
}
