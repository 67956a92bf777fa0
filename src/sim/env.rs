//! [`Env`] on a turmoil host.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::Instant;
use turmoil::net::{TcpListener, TcpStream, UdpSocket};

use crate::env::{Datagrams, Env, Listener, Moment, Stream, Thread, ThreadMain};

/// The wall clock's reading when a simulation starts: 1 January 2030.
const EPOCH: Duration = Duration::from_secs(1_893_456_000);

/// Sockets need a turmoil host. All else works in any `LocalSet` on paused tokio time.
pub(crate) struct Simulated {
    origin: Instant,
    random: Mutex<fastrand::Rng>,
}

impl Simulated {
    pub(crate) fn new(seed: u64) -> Self {
        Self { origin: Instant::now(), random: Mutex::new(fastrand::Rng::with_seed(seed)) }
    }
}

/// turmoil binds only the unspecified address, which stands for the host's own.
fn any_interface(address: SocketAddr) -> SocketAddr {
    (Ipv4Addr::UNSPECIFIED, address.port()).into()
}

#[async_trait]
impl Env for Simulated {
    fn wall_clock(&self) -> SystemTime {
        let elapsed = turmoil::sim_elapsed().unwrap_or_else(|| self.origin.elapsed());
        SystemTime::UNIX_EPOCH + EPOCH + elapsed
    }

    fn now(&self) -> Moment {
        Moment::default() + self.origin.elapsed()
    }

    fn random(&self) -> u64 {
        self.random.lock().u64(..)
    }

    fn memory_bytes(&self) -> u64 {
        0
    }

    fn is_simulated(&self) -> bool {
        true
    }

    fn spawn_thread(&self, _name: String, main: ThreadMain) -> io::Result<Thread> {
        Ok(Thread::simulated(main))
    }

    async fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        let listener = TcpListener::bind(any_interface(address)).await?;
        let address = SocketAddr::new(address.ip(), listener.local_addr()?.port());
        Ok(Box::new(Bound { listener, address }))
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(TcpStream::connect(address).await?))
    }

    async fn bind_datagrams(&self, address: SocketAddr) -> io::Result<Box<dyn Datagrams>> {
        Ok(Box::new(UdpSocket::bind(any_interface(address)).await?))
    }

    async fn resolve(&self, host_and_port: &str) -> io::Result<Vec<SocketAddr>> {
        let address =
            host_and_port.parse().map_err(|_| io::Error::other("the simulation has no DNS"));
        Ok(vec![address?])
    }
}

struct Bound {
    listener: TcpListener,
    address: SocketAddr,
}

#[async_trait]
impl Listener for Bound {
    async fn accept(&self) -> io::Result<(Box<dyn Stream>, SocketAddr)> {
        let (stream, from) = self.listener.accept().await?;
        Ok((Box::new(stream), from))
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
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
