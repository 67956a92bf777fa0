//! Requests to stop, and the signals that a server must outlive.

use std::{io, time::Duration};

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlC, CtrlShutdown, ctrl_c, ctrl_shutdown};
use tokio::time::timeout;

use super::Failure;

/// A wrapper such as `sudo` or `timeout` passes on a signal that the whole process group has got
/// already. Both arrive well within this time.
const ECHO_WINDOW: Duration = Duration::from_secs(1);

/// Once this exists, a signal waits for [`Signals::next`] and does not end the process.
#[cfg(unix)]
pub(super) struct Signals {
    interrupt: Signal,
    terminate: Signal,
    /// The warning before a limit kills the process. Linux repeats it for each second of CPU time.
    cpu_limit: Signal,
}
#[cfg(windows)]
pub(super) struct Signals {
    ctrl_c: CtrlC,
    shutdown: CtrlShutdown,
}

impl Signals {
    /// Ctrl-C, SIGTERM or its like, and SIGXCPU.
    pub(super) fn catch() -> Result<Self, Failure> {
        #[cfg(unix)]
        let caught = || {
            Ok(Self {
                interrupt: catch(libc::SIGINT)?,
                terminate: catch(libc::SIGTERM)?,
                cpu_limit: catch(libc::SIGXCPU)?,
            })
        };
        #[cfg(windows)]
        let caught = || Ok(Self { ctrl_c: ctrl_c()?, shutdown: ctrl_shutdown()? });
        caught().map_err(cannot_catch)
    }

    pub(super) async fn next(&mut self) {
        let _ = self.next_outcome().await;
    }

    /// The next signal. The CPU limit is a failure, so that a process supervisor restarts the node.
    pub(super) async fn next_outcome(&mut self) -> Result<(), Failure> {
        #[cfg(unix)]
        tokio::select! {
            biased;
            _ = self.interrupt.recv() => Ok(()),
            _ = self.terminate.recv() => Ok(()),
            _ = self.cpu_limit.recv() => {
                Err(Failure::failed("the process has reached its limit on CPU time (SIGXCPU)"))
            }
        }
        #[cfg(windows)]
        tokio::select! {
            biased;
            _ = self.ctrl_c.recv() => Ok(()),
            _ = self.shutdown.recv() => Ok(()),
        }
    }

    /// The next request that is no echo of the signal that has just come.
    pub(super) async fn repeated(&mut self) {
        let echoes = async {
            loop {
                self.next().await;
            }
        };
        let _ = timeout(ECHO_WINDOW, echoes).await;
        while self.next_outcome().await.is_err() {}
    }
}

/// Keeps the process running when its terminal closes, when a log rotator signals it, and when a
/// file passes the limit on size, which then fails that write. Rust ignores SIGPIPE already.
pub(super) fn survive_other_signals() -> Result<(), Failure> {
    #[cfg(unix)]
    {
        // A handler stays for good. Unlike ignoring, it leaves child processes and the
        // application's own handlers alone.
        for number in [libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2, libc::SIGXFSZ] {
            drop(catch(number).map_err(cannot_catch)?);
        }
        // It stops a background job that writes to its terminal. With a handler, that write would
        // be tried again for ever.
        // SAFETY: ignoring a signal installs no code, and `SIGTTOU` is a valid number.
        unsafe { libc::signal(libc::SIGTTOU, libc::SIG_IGN) };
    }
    Ok(())
}

#[cfg(unix)]
fn catch(number: libc::c_int) -> io::Result<Signal> {
    signal(SignalKind::from_raw(number))
}

fn cannot_catch(why: io::Error) -> Failure {
    Failure::failed(format!("cannot catch signals: {why}"))
}
