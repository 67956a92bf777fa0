//! The operating system's clocks, sockets and threads.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    panic::AssertUnwindSafe,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use futures_util::FutureExt;
use tokio::net::{TcpListener, TcpSocket, UdpSocket};

use super::{AgreedTime, Datagrams, Env, Listener, Moment, Stream, Thread, ThreadMain};

pub(crate) struct Real {
    origin: Origin,
    agreed_time: AgreedTime,
}

impl Real {
    pub(crate) fn new() -> Self {
        Self { origin: Origin::now(), agreed_time: AgreedTime::default() }
    }
}

#[async_trait]
impl Env for Real {
    fn wall_clock(&self) -> SystemTime {
        SystemTime::now()
    }

    fn agreed_time(&self) -> &AgreedTime {
        &self.agreed_time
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

    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    fn release_free_memory(&self) {
        // SAFETY: it takes no pointer, and touches only blocks that are free, under their locks.
        unsafe { libc::malloc_trim(0) };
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
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // First, since a dial that gets no answer holds its descriptor for seconds.
        super::files::check_room_for_store(&socket)?;
        let stream = socket.connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }

    async fn bind_datagrams(&self, address: SocketAddr) -> io::Result<Box<dyn Datagrams>> {
        Ok(Box::new(Udp { socket: UdpSocket::bind(address).await?, is_ipv6: address.is_ipv6() }))
    }

    async fn resolve(&self, host_and_port: &str) -> io::Result<Vec<SocketAddr>> {
        // tokio panics if a limit on threads leaves it none for the lookup.
        let lookup = AssertUnwindSafe(tokio::net::lookup_host(host_and_port)).catch_unwind();
        let found = lookup.await.map_err(|_| io::Error::other("cannot start a thread"))?;
        Ok(found?.map(canonical).collect())
    }

    fn own_addresses(&self) -> io::Result<Vec<IpAddr>> {
        let interfaces = if_addrs::get_if_addrs()?.into_iter();
        Ok(interfaces.filter(|it| it.is_oper_up()).map(|it| it.ip()).collect())
    }

    fn source_towards(&self, peer: SocketAddr) -> Option<IpAddr> {
        let any: IpAddr = if peer.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        // Connecting a UDP socket only looks up the route.
        let socket = std::net::UdpSocket::bind((any, 0)).ok()?;
        socket.connect(peer).ok()?;
        Some(socket.local_addr().ok()?.ip())
    }
}

/// A socket on `[::]` shows an IPv4 peer as `::ffff:a.b.c.d`, which is not what that advertises.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

#[async_trait]
impl Listener for TcpListener {
    async fn accept(&self) -> io::Result<(Box<dyn Stream>, SocketAddr)> {
        let (stream, from) = TcpListener::accept(self).await?;
        super::files::check_room_for_store(&stream)?;
        stream.set_nodelay(true)?;
        Ok((Box::new(stream), canonical(from)))
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        self.local_addr()
    }
}

struct Udp {
    socket: UdpSocket,
    is_ipv6: bool,
}

#[async_trait]
impl Datagrams for Udp {
    async fn send_to(&self, datagram: &[u8], to: SocketAddr) -> io::Result<()> {
        // Only Linux takes a plain IPv4 address on an IPv6 socket.
        let to = match to {
            SocketAddr::V4(to) if self.is_ipv6 => (to.ip().to_ipv6_mapped(), to.port()).into(),
            _ => to,
        };
        self.socket.send_to(datagram, to).await.map(drop)
    }

    async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.socket.recv_from(buffer).await.map(|(size, from)| (size, canonical(from)))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_ipv6_socket_knows_an_ipv4_peer_by_its_own_address() {
        let mapped = SocketAddr::from((Ipv4Addr::LOCALHOST.to_ipv6_mapped(), 0));
        let Ok(socket) = UdpSocket::bind(mapped).await else {
            return eprintln!("skipped: this machine has no IPv6");
        };
        let peer = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let udp = Udp { socket, is_ipv6: true };
        let address = peer.local_addr().unwrap();
        udp.send_to(b"ping", address).await.unwrap();
        let (_, from) = peer.recv_from(&mut [0; 8]).await.unwrap();
        peer.send_to(b"pong", from).await.unwrap();
        assert_eq!(udp.recv_from(&mut [0; 8]).await.unwrap(), (4, address));
    }

    #[test]
    fn a_lookup_for_which_no_thread_can_start_is_an_error() {
        let mut starved = tokio::runtime::Builder::new_current_thread();
        let runtime = starved.thread_stack_size(1 << (usize::BITS - 2)).build().unwrap();
        let error = runtime.block_on(Real::new().resolve("localhost:1")).unwrap_err();
        assert_eq!(error.to_string(), "cannot start a thread");
    }

    #[test]
    fn loopback_is_among_the_own_addresses_and_is_reached_from_itself() {
        let real = Real::new();
        let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
        let peer = std::net::UdpSocket::bind((loopback, 0)).unwrap();
        assert!(real.own_addresses().unwrap().contains(&loopback));
        assert_eq!(real.source_towards(peer.local_addr().unwrap()), Some(loopback));
    }
}
