//! A thread that runs one future, with a private tokio runtime and actix system.

use std::io;

use futures_util::future::LocalBoxFuture;
use tokio::sync::oneshot;

pub(crate) type ThreadMain = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

/// A running thread. Dropping the handle leaves it running.
pub(crate) struct Thread {
    ended: oneshot::Receiver<()>,
}

impl Thread {
    pub(super) fn real(name: String, main: ThreadMain) -> io::Result<Self> {
        let (end, ended) = oneshot::channel();
        std::thread::Builder::new().name(name).spawn(move || {
            let _end = end;
            actix::System::new().block_on(main());
        })?;
        Ok(Self { ended })
    }

    /// Stands in for a thread with a task of the caller's `LocalSet`.
    #[cfg(any(test, feature = "sim"))]
    pub(crate) fn simulated(main: ThreadMain) -> Self {
        let (end, ended) = oneshot::channel();
        tokio::task::spawn_local(async move {
            let _end = end;
            tokio::task::LocalSet::new().run_until(main()).await;
        });
        Self { ended }
    }

    /// Waits until the thread's future has ended or panicked, and its tasks are dropped.
    pub(crate) async fn join(self) {
        // Nothing is ever sent: the sender is dropped last.
        let _ = self.ended.await;
    }
}
