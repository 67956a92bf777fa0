//! The traits that the real world and the simulated one implement.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::SystemTime,
};

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{AgreedTime, Moment, Thread, ThreadMain, time_at};

pub(crate) type SharedEnv = Arc<dyn Env>;

#[async_trait]
pub(crate) trait Env: Send + Sync + 'static {
    /// This machine's own. It may jump by decades, so it is for display only.
    fn wall_clock(&self) -> SystemTime;

    /// For firing timers and for the dates of what is stored: the median of the members' wall clocks,
    /// or this node's if there are fewer than three. Retention must go by [`Env::now`].
    fn cluster_time(&self) -> SystemTime {
        self.agreed_time()
            .earliest()
            .map_or_else(|| self.wall_clock(), |it| time_at(self.now(), it))
    }

    /// For setting timers. It differs from [`Env::cluster_time`] only while that is in doubt, and is
    /// then the latest that it may be, so that no timer turns out to be early.
    fn latest_cluster_time(&self) -> SystemTime {
        self.agreed_time().latest().map_or_else(|| self.wall_clock(), |it| time_at(self.now(), it))
    }

    fn agreed_time(&self) -> &AgreedTime;

    /// The clock of leases. It never goes back, and it runs while the process or the machine is
    /// paused.
    fn now(&self) -> Moment;

    /// Unique enough for ids and jitter; not for secrets.
    fn random(&self) -> u64;

    /// Randomness for keys: the system's, except in a simulation, which must replay from its seed.
    fn fill_key(&self, key: &mut [u8]) -> io::Result<()> {
        if !self.is_simulated() {
            return getrandom::fill(key).map_err(|cause| io::Error::other(cause.to_string()));
        }
        for part in key.chunks_mut(8) {
            part.copy_from_slice(&self.random().to_le_bytes()[..part.len()]);
        }
        Ok(())
    }

    /// The resident memory of the process, or 0 where that cannot be told.
    fn memory_bytes(&self) -> u64;

    /// How much more the process could take: the least that the machine and its control groups
    /// have left. `None` where that cannot be told.
    fn spare_memory_bytes(&self) -> Option<u64> {
        None
    }

    /// Has the allocator give back the whole pages that it holds free, if it would not by itself.
    fn release_free_memory(&self) {}

    /// Whether all threads are tasks of one, on virtual time. Then nothing may spin or block, and
    /// time slices must be counted, because no time passes within them.
    fn is_simulated(&self) -> bool;

    /// Runs `main` on a thread of its own, where `tokio::task::spawn_local` works. Tasks that it
    /// spawned end with it.
    fn spawn_thread(&self, name: String, main: ThreadMain) -> io::Result<Thread>;

    async fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>>;

    async fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>>;

    async fn bind_datagrams(&self, address: SocketAddr) -> io::Result<Box<dyn Datagrams>>;

    /// All addresses of `host:port`.
    async fn resolve(&self, host_and_port: &str) -> io::Result<Vec<SocketAddr>>;

    /// The addresses of this machine's interfaces that are up, in the system's order.
    fn own_addresses(&self) -> io::Result<Vec<IpAddr>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The address that a packet for `peer` would come from, if there is a route. Sends nothing.
    fn source_towards(&self, _peer: SocketAddr) -> Option<IpAddr> {
        None
    }
}

/// A connection, with Nagle's algorithm off.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

#[async_trait]
pub(crate) trait Listener: Send + Sync + 'static {
    async fn accept(&self) -> io::Result<(Box<dyn Stream>, SocketAddr)>;

    fn local_address(&self) -> io::Result<SocketAddr>;
}

#[async_trait]
pub(crate) trait Datagrams: Send + Sync + 'static {
    async fn send_to(&self, datagram: &[u8], to: SocketAddr) -> io::Result<()>;

    async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)>;
}
