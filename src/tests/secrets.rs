//! Clusters with a secret: changing it, and what a recording of their traffic is worth.

use std::{
    cell::Cell,
    io,
    net::SocketAddr,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use async_trait::async_trait;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, sleep, sleep_until},
};

use super::*;
use crate::{
    Error,
    config::ClusterConfig,
    env::{Datagrams, Env, Stream},
    membership::Liveness,
    sim::{Alteration, SimDisk, SimEnv, Testbed, world::address},
};

const OLD: &str = "the secret of last year";
const NEW: &str = "the secret of this year";

/// The current secret and one more that is accepted. An empty text stands for none at all.
type Secrets = (&'static str, Option<&'static str>);

fn set(config: &mut ClusterConfig, (current, accepted): Secrets) {
    config.secret = Some(current).filter(|it| !it.is_empty()).map(Into::into);
    config.accepted_secrets =
        accepted.iter().filter(|it| !it.is_empty()).map(|it| (*it).into()).collect();
    config.accept_unsecured = accepted == Some("");
}

/// Each node starts with what the cell holds at that time.
fn cluster_using(first: Secrets) -> (Cluster, Rc<Cell<Secrets>>) {
    let secrets = Rc::new(Cell::new(first));
    let configured = secrets.clone();
    let cluster = Cluster::new(3, 3, move |mut config| {
        config.cluster.shards = 12;
        set(&mut config.cluster, configured.get());
        Node::builder(config)
    });
    (cluster, secrets)
}

fn refusal_of_a_newcomer(cluster: &mut Cluster) -> String {
    let newcomer = cluster.add();
    match cluster.failure(newcomer) {
        Error::Refused(cause) => cause,
        other => panic!("{other}"),
    }
}

/// Three rolling restarts. Through each, the nodes that stay up write without a single failure.
/// Returns what a node that still has `from` is then told.
fn rotate(from: &'static str, to: &'static str) -> String {
    let (mut cluster, secrets) = cluster_using((from, None));
    let mut versions = [None; 12];
    for step in [(from, Some(to)), (to, Some(from)), (to, None)] {
        secrets.set(step);
        for node in 0..3 {
            let stop = Rc::new(Cell::new(false));
            let stopped = stop.clone();
            let writer = cluster.spawn((node + 1) % 3, async move |node| {
                let count_up = async |(key, mut version): (usize, _)| {
                    while !stopped.get() {
                        let key = key.to_string();
                        let written = node.cache().compare_and_set(&key, version, "v", None).await;
                        version = Some(written.unwrap());
                        sleep(millis(20)).await;
                    }
                    version
                };
                futures_util::future::join_all(versions.into_iter().enumerate().map(count_up)).await
            });
            cluster.shutdown(node);
            cluster.restart(node);
            cluster.wait("all run", |cluster| cluster.running().len() == 3);
            cluster.settle();
            stop.set(true);
            let after = cluster.join(writer);
            assert!(after.iter().zip(&versions).all(|(after, before)| after != before));
            versions = after.try_into().unwrap();
        }
    }
    secrets.set((from, None));
    refusal_of_a_newcomer(&mut cluster)
}

#[test]
fn the_secret_is_changed_under_load_and_the_old_one_is_then_refused() {
    assert!(rotate(OLD, NEW).contains("wrong cluster secret"));
}

#[test]
fn a_running_cluster_is_given_its_first_secret_under_load() {
    assert!(rotate("", NEW).contains("requires a cluster secret"));
}

#[test]
fn a_cluster_with_a_secret_fails_over_and_heals_after_its_tickets_have_run_out() {
    let (mut cluster, _) = cluster_using((OLD, None));
    cluster.fill_cache(0, 50);
    cluster.run_for(secs(1));
    cluster.isolate(2);
    cluster.run_for(secs(12));
    assert_eq!((cluster.leads(2), cluster.cached(0, 50)), (0, 50));
    cluster.heal();
    cluster.settle();
    let since =
        |cluster: &mut Cluster| cluster.on(0, async |node| node.view().members[&name(2)].since);
    let before = since(&mut cluster);
    cluster.run_for(secs(22));
    assert_eq!(since(&mut cluster), before, "it was suspected while tickets were renewed");
}

/// All that some nodes have sent or read.
#[derive(Default)]
struct Tape {
    streams: Vec<u8>,
    /// With the time and the destination.
    datagrams: Vec<(Instant, SocketAddr, Vec<u8>)>,
}

/// One of a node's sockets.
struct Tapped<T>(T, Arc<Mutex<Tape>>);

impl Alteration for Arc<Mutex<Tape>> {
    fn stream(&self, stream: Box<dyn Stream>) -> Box<dyn Stream> {
        Box::new(Tapped(stream, self.clone()))
    }

    fn datagrams(&self, socket: Box<dyn Datagrams>) -> Box<dyn Datagrams> {
        Box::new(Tapped(socket, self.clone()))
    }
}

#[async_trait]
impl Datagrams for Tapped<Box<dyn Datagrams>> {
    async fn send_to(&self, datagram: &[u8], to: SocketAddr) -> io::Result<()> {
        self.1.lock().datagrams.push((Instant::now(), to, datagram.into()));
        self.0.send_to(datagram, to).await
    }

    async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.0.recv_from(buffer).await
    }
}

impl AsyncRead for Tapped<Box<dyn Stream>> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = to.filled().len();
        let polled = Pin::new(&mut self.0).poll_read(cx, to);
        self.1.lock().streams.extend(&to.filled()[before..]);
        polled
    }
}

impl AsyncWrite for Tapped<Box<dyn Stream>> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut self.0).poll_write(cx, bytes);
        polled.map_ok(|written| {
            self.1.lock().streams.extend(&bytes[..written]);
            written
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

/// Nodes 0 and 1 share one simulated host.
fn port(node: usize) -> SocketAddr {
    ([127, 0, 0, 1], address(0).port() + node as u16).into()
}

async fn start(
    node: usize,
    secret: &'static str,
    seed: u64,
    founders: usize,
) -> (Node, Arc<Mutex<Tape>>) {
    let mut config = Config::default();
    let tape = Arc::<Mutex<Tape>>::default();
    config.cluster.seeds = (0..2).map(|seed| port(seed).to_string()).collect();
    config.cluster.bootstrap_expect = founders;
    config.cluster.shards = 4;
    config.node.name = name(node);
    config.node.listen = port(node);
    config.cluster.name = "open-sesame".into();
    set(&mut config.cluster, (secret, None));
    let open = Box::new(|env: &dyn Env| Ok(SimDisk::default().open(env)));
    let env = tape.clone().over(SimEnv::new(seed));
    (Node::builder(config).start_in(env, open).await.unwrap(), tape)
}

fn on_one_host(story: impl Future<Output = ()> + 'static) {
    Testbed::loopback().run(story);
}

#[test]
fn a_recording_shows_names_and_values_only_without_a_secret() {
    for secret in ["", OLD] {
        on_one_host(async move {
            let (a, of_a) = start(0, secret, 1, 2).await;
            let (_b, of_b) = start(1, secret, 2, 2).await;
            a.ready(secs(10)).await.unwrap();
            a.cache().set("the-vault", "forty-thieves", None).await.unwrap();
            sleep(secs(1)).await;
            let of_a = of_a.lock();
            let of_b = of_b.lock();
            let streams = [&of_a.streams[..], &of_b.streams].concat();
            let datagrams: Vec<_> = of_a.datagrams.iter().flat_map(|it| it.2.clone()).collect();
            let shows = |wire: &[u8], text: &str| String::from_utf8_lossy(wire).contains(text);
            for text in ["open-sesame", "the-vault", "forty-thieves"] {
                assert_eq!(shows(&streams, text), secret.is_empty(), "{text}");
            }
            let store = a.view().members[&name(0)].store.to_string();
            assert_eq!(shows(&datagrams, &store), secret.is_empty());
            assert!(!datagrams.is_empty() && !shows(&streams, OLD) && !shows(&datagrams, OLD));
        });
    }
}

#[test]
fn a_dead_node_is_brought_to_life_by_its_old_gossip_only_without_a_secret() {
    for secret in ["", OLD] {
        on_one_host(async move {
            // Too few to found a cluster, whose gossip a wiped node would not hear anyway.
            let (a, _) = start(0, secret, 1, 3).await;
            let (b, tape) = start(1, secret, 2, 3).await;
            sleep(secs(3)).await;
            let recording = std::mem::take(&mut tape.lock().datagrams);
            let _ = tokio::join!(a.abort(), b.abort());
            sleep(millis(100)).await;

            // Wiped, so that it has heard none of this before.
            let (a, _) = start(0, secret, 3, 3).await;
            let socket = SimEnv::new(0).bind_datagrams(port(1)).await.unwrap();
            let delay = recording[0].0.elapsed();
            let mut has_lived = false;
            for (sent, to, datagram) in recording {
                sleep_until(sent + delay).await;
                socket.send_to(&datagram, to).await.unwrap();
                let view = a.view();
                has_lived |=
                    view.members.get(&name(1)).is_some_and(|b| b.liveness == Liveness::Live);
            }
            assert_eq!(has_lived, secret.is_empty());
            assert_eq!(a.view().members.len() > 1, secret.is_empty());
        });
    }
}

#[test]
fn keys_come_from_the_seed_in_a_simulation_and_differ_otherwise() {
    let key = |env: &dyn Env| {
        let mut key = [0; 29];
        env.fill_key(&mut key).unwrap();
        key
    };
    assert_eq!(key(&SimEnv::new(1)), key(&SimEnv::new(1)));
    assert_ne!(key(&SimEnv::new(1)), key(&SimEnv::new(2)));
    assert_ne!(key(&crate::env::Real::new()), key(&crate::env::Real::new()));
}
