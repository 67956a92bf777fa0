//! The operating system's clocks, sockets and threads.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::{Datagrams, Env, Listener, Moment, Stream, Thread, ThreadMain};

pub(crate) struct Real {
    origin: Origin,
}

impl Real {
    pub(crate) fn new() -> Self {
        Self { origin: Origin::now() }
    }
}

#[async_trait]
impl Env for Real {
    fn wall_clock(&self) -> SystemTime {
        SystemTime::now()
    }

    fn now(&self) -> Moment {
        Moment::default() + self.origin.elapsed()
    }

    fn random(&self) -> u64 {
        // Each `RandomState` has fresh keys, which start from the operating system's entropy.
        RandomState::new().hash_one(())
    }

    fn memory_bytes(&self) -> u64 {
        memory_stats::memory_stats().map_or(0, |stats| stats.physical_mem as u64)
    }

    fn spare_memory_bytes(&self) -> Option<u64> {
        super::memory::spare_bytes("/".as_ref())
    }

    fn is_simulated(&self) -> bool {
        false
    }

    fn spawn_thread(&self, name: String, main: ThreadMain) -> io::Result<Thread> {
        Thread::real(name, main)
    }

    async fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        Ok(Box::new(TcpListener::bind(address).await?))
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }

    async fn bind_datagrams(&self, address: SocketAddr) -> io::Result<Box<dyn Datagrams>> {
        Ok(Box::new(UdpSocket::bind(address).await?))
    }

    async fn resolve(&self, host_and_port: &str) -> io::Result<Vec<SocketAddr>> {
        Ok(tokio::net::lookup_host(host_and_port).await?.collect())
    }
}

#[async_trait]
impl Listener for TcpListener {
    async fn accept(&self) -> io::Result<(Box<dyn Stream>, SocketAddr)> {
        let (stream, from) = TcpListener::accept(self).await?;
        stream.set_nodelay(true)?;
        Ok((Box::new(stream), from))
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        self.local_addr()
    }
}

#[async_trait]
impl Datagrams for UdpSocket {
    async fn send_to(&self, datagram: &[u8], to: SocketAddr) -> io::Result<()> {
        UdpSocket::send_to(self, datagram, to).await.map(drop)
    }

    async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        UdpSocket::recv_from(self, buffer).await
    }
}

/// Linux's monotonic clock stands still while the machine is suspended; its boot clock does not.
#[cfg(target_os = "linux")]
struct Origin(Duration);

#[cfg(target_os = "linux")]
impl Origin {
    fn now() -> Self {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        Self(Duration::new(time.tv_sec.unsigned_abs(), time.tv_nsec as u32))
    }

    fn elapsed(&self) -> Duration {
        Self::now().0.saturating_sub(self.0)
    }
}

#[cfg(not(target_os = "linux"))]
struct Origin(std::time::Instant);

#[cfg(not(target_os = "linux"))]
impl Origin {
    fn now() -> Self {
        Self(std::time::Instant::now())
    }

    fn elapsed(&self) -> Duration {
        self.0.elapsed()
    }
}
