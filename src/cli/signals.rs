//! Requests to stop: Ctrl-C, and SIGTERM or its like.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlC, CtrlShutdown, ctrl_c, ctrl_shutdown};

use super::Failure;

/// From its making on, a signal is kept for [`Signals::next`] and does not end the process.
#[cfg(unix)]
pub(super) struct Signals(Signal, Signal);
#[cfg(windows)]
pub(super) struct Signals(CtrlC, CtrlShutdown);

impl Signals {
    pub(super) fn catch() -> Result<Self, Failure> {
        #[cfg(unix)]
        let caught =
            || Ok(Self(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?));
        #[cfg(windows)]
        let caught = || Ok(Self(ctrl_c()?, ctrl_shutdown()?));
        caught().map_err(|why: io::Error| Failure::failed(format!("cannot catch signals: {why}")))
    }

    pub(super) async fn next(&mut self) {
        tokio::select! {
            biased;
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
