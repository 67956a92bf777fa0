//! [`Env`] on a simulated machine.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    network::Network,
    sockets::{SimDatagrams, SimListener, SimStream},
};
use crate::env::{AgreedTime, Datagrams, Env, Listener, Moment, Stream, Thread, ThreadMain};

/// The wall clock's reading when a simulation starts: 1 January 2030.
pub(crate) const EPOCH: Duration = Duration::from_secs(1_893_456_000);

pub(crate) struct SimEnv {
    machine: usize,
    network: Network,
    random: Mutex<fastrand::Rng>,
    origin: Instant,
    /// The world's time at `origin`.
    started: Duration,
    skew_millis: Arc<AtomicI64>,
    agreed_time: AgreedTime,
}

impl SimEnv {
    pub(super) fn on_machine(
        machine: usize,
        network: Network,
        seed: u64,
        started: Duration,
        skew_millis: Arc<AtomicI64>,
    ) -> Self {
        let random = Mutex::new(fastrand::Rng::with_seed(seed));
        Self {
            machine,
            network,
            random,
            origin: Instant::now(),
            started,
            skew_millis,
            agreed_time: AgreedTime::default(),
        }
    }
}

#[async_trait]
impl Env for SimEnv {
    fn wall_clock(&self) -> SystemTime {
        let millis = (EPOCH + self.started + self.origin.elapsed()).as_millis() as u64;
        let skewed = millis.saturating_add_signed(self.skew_millis.load(Relaxed));
        SystemTime::UNIX_EPOCH + Duration::from_millis(skewed)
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
        Ok(Box::new(SimListener::bind(&self.network, self.machine, address.port())?))
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(SimStream::connect(&self.network, self.machine, address).await?))
    }

    async fn bind_datagrams(&self, address: SocketAddr) -> io::Result<Box<dyn Datagrams>> {
        Ok(Box::new(SimDatagrams::bind(&self.network, self.machine, address.port())?))
    }

    async fn resolve(&self, host_and_port: &str) -> io::Result<Vec<SocketAddr>> {
        if let Ok(address) = host_and_port.parse() {
            return Ok(vec![address]);
        }
        let listed = host_and_port.rsplit_once(':').and_then(|(name, port)| {
            let network = self.network.lock();
            let port = port.parse().ok()?;
            let machines = network.names.get(&(self.machine, name.to_owned()))?;
            Some(machines.iter().map(|&machine| network.address_of((machine, port))).collect())
        });
        listed.ok_or_else(|| io::Error::other("no such name"))
    }

    fn own_addresses(&self) -> io::Result<Vec<IpAddr>> {
        Ok(vec![self.network.lock().ip_of(self.machine)])
    }

    fn source_towards(&self, peer: SocketAddr) -> Option<IpAddr> {
        let network = self.network.lock();
        network.port_of(peer).map(|_| network.ip_of(self.machine))
    }
}
