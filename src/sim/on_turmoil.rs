//! [`Env`] on a turmoil host: for the tests of single layers, and as a second opinion on our own
//! simulated world.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    time::SystemTime,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::Instant;
use turmoil::net::{TcpListener, TcpStream, UdpSocket};

use super::world::EPOCH;
use crate::env::{AgreedTime, Datagrams, Env, Listener, Moment, Stream, Thread, ThreadMain};

/// Sockets need a turmoil host. All else works in any `LocalSet` on paused tokio time.
pub(crate) struct Simulated {
    origin: Instant,
    agreed_time: AgreedTime,
    random: Mutex<fastrand::Rng>,
}

impl Simulated {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            origin: Instant::now(),
            agreed_time: AgreedTime::default(),
            random: Mutex::new(fastrand::Rng::with_seed(seed)),
        }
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

    fn agreed_time(&self) -> &AgreedTime {
        &self.agreed_time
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

#[test]
fn three_nodes_fail_over_on_turmoil_too() {
    use std::{sync::Arc, time::Duration};

    use super::{SimDisk, plan::node_name, world::address};
    use crate::{Config, Node};

    async fn start(number: usize) -> Result<Node, Box<dyn std::error::Error>> {
        let mut config = Config::default();
        config.cluster.seeds = (0..3).map(|seed| address(seed).to_string()).collect();
        (config.cluster.bootstrap_expect, config.cluster.shards) = (3, 12);
        (config.node.name, config.node.listen) = (node_name(number), address(number));
        let open = Box::new(|env: &dyn Env| Ok(SimDisk::default().open(env)));
        let env = Arc::new(Simulated::new(number as u64));
        let node = Node::builder(config).start_in(env, open).await?;
        node.ready(Duration::from_secs(10)).await?;
        Ok(node)
    }

    let mut sim = turmoil::Builder::new()
        .rng_seed(1)
        .simulation_duration(Duration::from_secs(60))
        .max_message_latency(Duration::from_millis(5))
        .tcp_capacity(1024)
        .udp_capacity(1024)
        .build();
    for number in 1..3 {
        sim.host(
            address(number).ip(),
            move || async move { Ok(start(number).await?.stopped().await?) },
        );
    }
    sim.client(address(0).ip(), async {
        let node = start(0).await?;
        for key in 0..50 {
            node.cache().set(&key.to_string(), "kept", None).await?;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        let leads = async |number| {
            let shards = node.cluster_status().await.shards;
            shards.iter().filter(|shard| shard.leader == Some(node_name(number))).count()
        };
        while leads(1).await == 0 {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        [0, 2].into_iter().for_each(|it| turmoil::partition(address(1).ip(), address(it).ip()));
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert_eq!(leads(0).await + leads(2).await, 12);
        for key in 0..50 {
            assert!(node.cache().get(&key.to_string()).await?.is_some());
        }
        Ok(())
    });
    sim.run().unwrap();
}
