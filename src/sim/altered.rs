//! An [`Env`] that a test has changed in a few respects.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::SystemTime,
};

use async_trait::async_trait;

use crate::env::{
    AgreedTime, Datagrams, Env, Listener, Moment, SharedEnv, Stream, Thread, ThreadMain,
};

/// Each method is given the world that it alters, and by default leaves the answer to it.
#[async_trait]
pub(crate) trait Alteration: Send + Sync + Sized + 'static {
    fn wall_clock(&self, base: &dyn Env) -> SystemTime {
        base.wall_clock()
    }

    fn fill_key(&self, base: &dyn Env, key: &mut [u8]) -> io::Result<()> {
        base.fill_key(key)
    }

    async fn resolve(&self, base: &dyn Env, name: &str) -> io::Result<Vec<SocketAddr>> {
        base.resolve(name).await
    }

    /// Given each connection that the node opens.
    fn stream(&self, stream: Box<dyn Stream>) -> Box<dyn Stream> {
        stream
    }

    fn datagrams(&self, socket: Box<dyn Datagrams>) -> Box<dyn Datagrams> {
        socket
    }

    fn over(self, base: impl Env) -> SharedEnv {
        Arc::new(Altered { alteration: self, base: Box::new(base) })
    }
}

struct Altered<A> {
    alteration: A,
    base: Box<dyn Env>,
}

#[async_trait]
impl<A: Alteration> Env for Altered<A> {
    fn wall_clock(&self) -> SystemTime {
        self.alteration.wall_clock(&*self.base)
    }

    fn agreed_time(&self) -> &AgreedTime {
        self.base.agreed_time()
    }

    fn now(&self) -> Moment {
        self.base.now()
    }

    fn random(&self) -> u64 {
        self.base.random()
    }

    fn fill_key(&self, key: &mut [u8]) -> io::Result<()> {
        self.alteration.fill_key(&*self.base, key)
    }

    fn memory_bytes(&self) -> u64 {
        self.base.memory_bytes()
    }

    fn spare_memory_bytes(&self) -> Option<u64> {
        self.base.spare_memory_bytes()
    }

    fn is_simulated(&self) -> bool {
        self.base.is_simulated()
    }

    fn spawn_thread(&self, name: String, main: ThreadMain) -> io::Result<Thread> {
        self.base.spawn_thread(name, main)
    }

    async fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        self.base.listen(address).await
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>> {
        Ok(self.alteration.stream(self.base.connect(address).await?))
    }

    async fn bind_datagrams(&self, address: SocketAddr) -> io::Result<Box<dyn Datagrams>> {
        Ok(self.alteration.datagrams(self.base.bind_datagrams(address).await?))
    }

    async fn resolve(&self, host_and_port: &str) -> io::Result<Vec<SocketAddr>> {
        self.alteration.resolve(&*self.base, host_and_port).await
    }

    fn own_addresses(&self) -> io::Result<Vec<IpAddr>> {
        self.base.own_addresses()
    }

    fn source_towards(&self, peer: SocketAddr) -> Option<IpAddr> {
        self.base.source_towards(peer)
    }
}
