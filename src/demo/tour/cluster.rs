//! The tour's nodes: in this process, on free loopback ports, with their data in a temporary folder.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use tempfile::TempDir;
use tokio::{net::TcpListener, task::JoinSet};

use crate::{Config, Node, NodeName, demo, http};

/// Several times what the slowest wait takes on an idle machine.
pub(super) const WAIT_MAX: Duration = Duration::from_secs(60);

pub(super) type Error = Box<dyn std::error::Error + Send + Sync>;

pub(super) struct LocalCluster {
    folder: TempDir,
    running: Vec<RunningNode>,
    started: u8,
}

struct RunningNode {
    node: Node,
    http: SocketAddr,
    /// Dropping it closes the port and its connections.
    _server: JoinSet<()>,
}

impl LocalCluster {
    pub(super) fn new() -> io::Result<Self> {
        let folder = TempDir::with_prefix("greenroom-demo-").map_err(|error| {
            io::Error::new(error.kind(), format!("cannot make a temporary folder: {error}"))
        })?;
        Ok(Self { folder, running: Vec::new(), started: 0 })
    }

    /// Starts the next of the nodes a, b, c and so on. Returns its HTTP address too.
    pub(super) async fn add(&mut self) -> Result<(Node, SocketAddr), Error> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let node = demo::describe(Node::builder(self.next_config(address)?)).start().await?;
        let mut server = JoinSet::new();
        let api = http::Server::from_listener(listener)?;
        server.spawn(api.serve(http::router(node.clone()), std::future::pending()));
        self.running.push(RunningNode { node: node.clone(), http: address, _server: server });
        self.started += 1;
        Ok((node, address))
    }

    fn next_config(&self, http: SocketAddr) -> Result<Config, Error> {
        let mut config = Config::default();
        let name = char::from(b'a' + self.started).to_string();
        config.cluster.name = format!("demo-{}", std::process::id());
        config.cluster.seeds =
            self.running.iter().map(|it| it.node.address().to_string()).collect();
        config.cluster.bootstrap_expect = 3;
        config.node.data_dir = self.folder.path().join(&name);
        config.node.name = name.parse()?;
        config.node.listen.set_port(0);
        config.http.listen = http;
        // One core's worth of hot keys then saturates a node.
        config.actors.schedulers = 1;
        // On a crowded machine that scheduler gets a sliver of a core, and its backlog takes seconds.
        config.actors.ask_timeout = WAIT_MAX;
        // In production the architect waits longer before it acts.
        config.architect.move_after = Duration::from_secs(2);
        config.architect.shrink_after = Duration::from_secs(2);
        config.architect.replace_after = Duration::from_secs(3);
        Ok(config)
    }

    pub(super) fn oldest(&self) -> Node {
        self.running[0].node.clone()
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = (&NodeName, SocketAddr)> {
        self.running.iter().map(|it| (it.node.name(), it.http))
    }

    /// Ends a node as a crash would.
    pub(super) async fn kill(&mut self, name: &NodeName) -> Result<(), Error> {
        let at = self.running.iter().position(|it| it.node.name() == name);
        let RunningNode { node, .. } = self.running.remove(at.ok_or("the node does not run")?);
        Ok(node.abort().await?)
    }

    /// Fails if a node has stopped by itself.
    pub(super) fn check(&self) -> Result<(), Error> {
        self.running.iter().try_for_each(|RunningNode { node, .. }| {
            match node.stopped().now_or_never() {
                Some(Err(cause)) => {
                    Err(format!("node {} has stopped: {cause}", node.name()).into())
                }
                _ => Ok(()),
            }
        })
    }

    /// There is nobody to hand over to, so the nodes just end.
    pub(super) async fn close(self) -> Result<(), Error> {
        let ends = join_all(self.running.iter().map(|it| it.node.abort())).await;
        self.folder.close()?;
        Ok(ends.into_iter().collect::<Result<(), _>>()?)
    }
}
