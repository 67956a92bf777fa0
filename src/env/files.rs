//! Shares out the process's limit on open files, so that sockets never leave the store without.
//!
//! A new descriptor always gets the lowest free number. So if no socket is kept whose number is
//! near the limit, those numbers stay free for the store, whatever else the process has open.
//!
//! ```text
//! 0                                                                    the limit
//! | anything, HTTP connections too | peers and health probes | the store only |
//! ```

use std::io;
#[cfg(unix)]
use std::os::fd::AsRawFd as Socket;
#[cfg(windows)]
use std::os::windows::io::AsRawSocket as Socket;

/// Well above its cached tables and its work together.
const STORE_MAX: usize = 256;

/// Segments of the log, a checkpoint, and a table of each run that a compaction reads.
const STORE_WORK: usize = 32;

/// A few for each level, and enough for 2 GiB of tables.
const TABLES: (usize, usize) = (10, 128);

/// Ten links to each of a hundred peers, and the connections that have yet to speak.
#[cfg(feature = "http")]
const PEERS_MAX: usize = 1536;

/// It is read each time, since an operator can change it while the process runs.
pub(crate) fn limit() -> usize {
    #[cfg(unix)]
    if let Some(files) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        return usize::try_from(files).unwrap_or(usize::MAX);
    }
    usize::MAX
}

/// How many tables the store may keep open.
pub(crate) fn tables_max() -> usize {
    for_store(limit()).saturating_sub(STORE_WORK).clamp(TABLES.0, TABLES.1)
}

/// How many connections a port may hold beside those that it has admitted.
pub(crate) fn unadmitted_max() -> usize {
    (limit() / 16).max(1)
}

/// Fails if `socket` must be closed, because it has a descriptor of the store's.
pub(crate) fn check_room_for_store(socket: &impl Socket) -> io::Result<()> {
    let limit = limit();
    if number(socket) < limit - for_store(limit) {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "the rest of the process's {limit} open files is kept for the store; raise `ulimit -n`"
    )))
}

#[cfg(feature = "http")]
pub(crate) fn leaves_room_for_peers(socket: &impl Socket) -> bool {
    let limit = limit();
    number(socket) < limit - for_store(limit) - PEERS_MAX.min(limit / 5)
}

fn for_store(limit: usize) -> usize {
    STORE_MAX.min(limit / 3)
}

#[cfg(unix)]
fn number(socket: &impl Socket) -> usize {
    socket.as_raw_fd() as usize
}

/// Only Unix has such a limit.
#[cfg(not(unix))]
fn number(_: &impl Socket) -> usize {
    0
}

#[cfg(all(test, unix))]
mod tests {
    use std::{fs::File, net::TcpListener, process::Command};

    use super::*;
    use crate::env::{Env, Real};

    #[tokio::test]
    async fn a_dial_with_a_descriptor_of_the_store_is_not_begun() {
        // The limit holds for a whole process, so the test runs again in one of its own.
        if limit() > 64 {
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", r#"ulimit -n 64 && exec "$0" "$1""#]);
            shell.arg(std::env::current_exe().unwrap()).arg("a_dial_with_a_descriptor_of_the");
            let report = String::from_utf8(shell.output().unwrap().stdout).unwrap();
            return assert!(report.contains("ok. 1 passed"), "{report}");
        }
        let peer = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = peer.local_addr().unwrap();
        let taken: Vec<_> =
            (0..limit() - for_store(limit())).map(|_| File::open("/dev/null").unwrap()).collect();
        let error = Real::new().connect(address).await.err().unwrap();
        assert!(error.to_string().contains("kept for the store"), "{error}");
        drop(taken);
        let later = std::net::TcpStream::connect(address).unwrap();
        assert_eq!(peer.accept().unwrap().1, later.local_addr().unwrap(), "the dial came first");
    }
}
