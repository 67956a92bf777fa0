//! Nodes on default settings, and what tests ask of them again and again.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    ops::Range,
    process::Command,
    thread,
};

use greenroom::cluster::{ClusterStatus, NodeState};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::{Client, Process, greenroom, until};

/// A node's file, folder and ports, which outlast its processes.
pub struct Node {
    pub name: String,
    pub peers: SocketAddr,
    pub http: SocketAddr,
    pub folder: TempDir,
    /// What its clients send. [`Node::start`] takes it from `GREENROOM_HTTP_TOKEN`.
    pub token: Option<String>,
    process: Option<Process>,
    _reserved: [Option<TcpSocket>; 2],
}

/// Linux gives a bound port to nobody else, yet lets a node listen on it as long as the socket
/// that holds it does not. So no other test can take the port of a node that is down.
fn reserve() -> (SocketAddr, Option<TcpSocket>) {
    loop {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let address = socket.local_addr().unwrap();
        if UdpSocket::bind(address).is_ok() {
            return (address, cfg!(target_os = "linux").then_some(socket));
        }
    }
}

impl Node {
    /// A cluster of one, not started yet.
    pub fn new(name: &str) -> Self {
        let (peers, first) = reserve();
        let (http, second) = reserve();
        let name = name.to_owned();
        let folder = TempDir::new().unwrap();
        let node = Self {
            name,
            peers,
            http,
            folder,
            token: None,
            process: None,
            _reserved: [first, second],
        };
        node.configure(&[], 1);
        node
    }

    pub fn configure(&self, seeds: &[SocketAddr], bootstrap_expect: usize) {
        let Self { name, peers, http, .. } = self;
        let seeds: Vec<_> = seeds.iter().map(SocketAddr::to_string).collect();
        let text = format!(
            "[cluster]\nname = 'shop'\nseeds = {seeds:?}\nbootstrap_expect = {bootstrap_expect}\n\
             [node]\nname = '{name}'\ndata_dir = 'data'\nlisten = '{peers}'\n\
             [http]\nlisten = '{http}'\n"
        );
        std::fs::write(self.folder.path().join("node.toml"), text).unwrap();
    }

    /// Any command, with this node's file.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = greenroom(arguments);
        command.args(["--config", "node.toml"]).current_dir(self.folder.path());
        command
    }

    /// Returns once it listens.
    pub fn start(&mut self, variables: &[(&str, &str)]) {
        if let Some((_, token)) = variables.iter().find(|it| it.0 == "GREENROOM_HTTP_TOKEN") {
            self.token = Some((*token).to_owned());
        }
        let process = Process::start(self.command(&["node"]).envs(variables.iter().copied()));
        self.process.insert(process).says("listening");
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the node has been started")
    }

    pub fn client(&self) -> Client {
        Client::connect(self.http).with_token(self.token.as_deref())
    }

    pub fn status(&self) -> ClusterStatus {
        serde_json::from_value(self.client().json("GET /v1/cluster", "")).unwrap()
    }

    /// The status of its own pool `jobs`.
    pub fn jobs(&self) -> serde_json::Value {
        let pools = self.client().json("GET /v1/pools", "");
        let is_own =
            |pool: &&serde_json::Value| pool["node"] == *self.name && pool["name"] == "jobs";
        pools.as_array().unwrap().iter().find(is_own).unwrap().clone()
    }

    /// How many shards each node leads, as this one sees it.
    pub fn leads(&self) -> BTreeMap<String, usize> {
        let mut leads = BTreeMap::new();
        for leader in self.status().shards.into_iter().filter_map(|shard| shard.leader) {
            *leads.entry(leader.to_string()).or_default() += 1;
        }
        leads
    }

    pub fn write_keys(&self, keys: Range<usize>) {
        let mut client = self.client();
        for key in keys {
            let answer = client.ask(&format!("PUT /v1/cache/key-{key}"), format!("value-{key}"));
            assert_eq!(answer.status, 204, "{}", answer.text());
        }
    }

    /// Asks once for each key, 16 at a time, and describes those that lack their value.
    pub fn missing_keys(&self, keys: Range<usize>) -> Vec<String> {
        let read = |first: usize| {
            let mut client = self.client();
            let missing = keys.clone().skip(first).step_by(16).filter_map(|key| {
                let text = client.ask(&format!("GET /v1/cache/key-{key}"), "").text();
                (text != format!("value-{key}")).then(|| format!("key-{key}: {text}"))
            });
            missing.collect::<Vec<_>>()
        };
        thread::scope(|scope| {
            let readers: Vec<_> = (0..16).map(|first| scope.spawn(move || read(first))).collect();
            readers.into_iter().flat_map(|reader| reader.join().unwrap()).collect()
        })
    }
}

pub struct Cluster {
    pub nodes: Vec<Node>,
}

impl Cluster {
    /// Nodes a, b and so on, settled.
    pub fn start(count: usize, variables: &[(&str, &str)]) -> Self {
        let mut nodes: Vec<_> = ('a'..).take(count).map(|it| Node::new(&it.to_string())).collect();
        let seeds: Vec<_> = nodes.iter().map(|node| node.peers).collect();
        for node in &mut nodes {
            node.configure(&seeds, count);
            node.start(variables);
        }
        let mut cluster = Self { nodes };
        cluster.settle();
        cluster
    }

    /// A node that would join, not started yet.
    pub fn newcomer(&self, name: &str) -> Node {
        let node = Node::new(name);
        let seeds = self.nodes.iter().map(|node| node.peers);
        node.configure(&seeds.collect::<Vec<_>>(), self.nodes.len());
        node
    }

    /// Waits until every node sees all up and connected, each shard with a leader and just its
    /// replicas, and no node leading more than 1.3 times its share.
    #[track_caller]
    pub fn settle(&mut self) {
        let count = self.nodes.len();
        until(|| {
            self.nodes.iter_mut().for_each(|node| node.process().assert_running());
            self.nodes.iter().try_for_each(|node| {
                let status = node.status();
                let leads = node.leads();
                let up = status.nodes.iter().filter(|it| it.state == NodeState::Up).count();
                let whole = status.shards.iter().filter(|it| it.replicas.len() == count.min(3));
                let whole = whole.count();
                let shards = status.shards.len();
                let is_fair = leads.values().all(|led| led * count * 10 <= shards * 13);
                let is_served = shards > 0 && [whole, leads.values().sum()] == [shards; 2];
                match up == count && status.all_connected && is_served && is_fair {
                    true => Ok(()),
                    false => Err(format!("{} sees {up} up, {whole} whole, {leads:?}", node.name)),
                }
            })
        });
    }
}
