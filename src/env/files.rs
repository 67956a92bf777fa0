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

use tokio::net::TcpStream;

/// Well above its cached tables and its work together.
const STORE_MAX: usize = 256;

/// Journals, a flush, and a table of each run that a compaction reads.
const STORE_WORK: usize = 32;

/// The fewest that fjall allows, and enough for 2 GiB of tables.
const TABLES: (usize, usize) = (10, 128);

/// Eight links to each of a hundred peers, and the connections that have yet to speak.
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
pub(crate) fn check_room_for_store(socket: &TcpStream) -> io::Result<()> {
    let limit = limit();
    if number(socket) < limit - for_store(limit) {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "the rest of the process's {limit} open files is kept for the store; raise `ulimit -n`"
    )))
}

#[cfg(feature = "http")]
pub(crate) fn leaves_room_for_peers(socket: &TcpStream) -> bool {
    let limit = limit();
    number(socket) < limit - for_store(limit) - PEERS_MAX.min(limit / 5)
}

fn for_store(limit: usize) -> usize {
    STORE_MAX.min(limit / 3)
}

#[cfg(unix)]
fn number(socket: &TcpStream) -> usize {
    std::os::fd::AsRawFd::as_raw_fd(socket) as usize
}

/// Only Unix has such a limit.
#[cfg(not(unix))]
fn number(_: &TcpStream) -> usize {
    0
}
