//! The transport's promises, on a simulated network.

mod calls;
mod fixtures;
mod framing;
mod fuzz;
mod handshakes;
mod links;
mod records;
mod secrets;
mod threads;

use std::{collections::BTreeMap, future::Future, io, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Instant, sleep},
};

use super::{
    frame::Frame,
    handshake::{Hello, HelloReply, LinkRequest, PeerInfo, VERSIONS},
    state::TransportState,
    *,
};
use crate::{
    codec,
    env::SharedEnv,
    env::Stream,
    ids::{ClusterId, NodeName},
    ids::{Generation, StoreId},
    sim::{SimEnv, Testbed},
};

pub(crate) const SILENCE: Duration = Duration::from_secs(2);

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn name(name: &str) -> NodeName {
    name.parse().unwrap()
}

/// Waits for `condition`, and returns how long that took in virtual time.
pub(crate) async fn until(what: &str, mut condition: impl FnMut() -> bool) -> Duration {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(30), "waited in vain until {what}");
        sleep(ms(1)).await;
    }
    began.elapsed()
}

/// Runs `story` on one simulated host, whose ports stand for nodes.
fn on_one_host(story: impl Future<Output = ()> + 'static) {
    let mut testbed = Testbed::loopback();
    testbed.expected_panic = Some("a handler's bug");
    testbed.run(story);
}

fn at(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

fn identity(node: &str, address: SocketAddr) -> Identity {
    Identity {
        cluster_name: "shop".into(),
        name: name(node),
        store: StoreId(address.port().into()),
        generation: Generation(1),
        address,
    }
}

fn env() -> SharedEnv {
    Arc::new(SimEnv::new(7))
}

async fn bind(identity: Identity) -> Transport {
    bind_with(identity, Keyring::default()).await
}

async fn bind_with(identity: Identity, keyring: Keyring) -> Transport {
    let env = Arc::new(SimEnv::new(identity.store.0));
    Transport::bind(env, identity.address, identity, SILENCE, keyring).await.unwrap()
}

fn book(peers: &[&Identity]) -> BTreeMap<NodeName, Peer> {
    let entry = |of: &Identity| Peer { address: of.address, generation: of.generation, live: true };
    peers.iter().map(|peer| (peer.name.clone(), entry(peer))).collect()
}

/// Nodes `a` and `b`, each in the other's address book.
async fn pair() -> (Transport, Transport) {
    let a = bind(identity("a", at(1))).await;
    let b = bind(identity("b", at(2))).await;
    a.set_peers(book(&[b.identity()]));
    b.set_peers(book(&[a.identity()]));
    (a, b)
}

async fn linked(from: &Transport, to: &str) -> Link {
    until("the link is open", || from.link(&name(to), Lane::Calls).is_some()).await;
    from.link(&name(to), Lane::Calls).unwrap()
}

async fn send(link: &Link, flow: u64, payload: impl Into<Bytes>) {
    let payload = payload.into();
    while let Err(error) = link.try_send(LinkService::Calls, flow, payload.clone()) {
        assert_eq!(error, SendError::Full);
        link.room().await;
    }
}

/// A peer that is played by hand, and does only what the story says.
struct Puppet(Box<dyn Stream>);

impl Puppet {
    async fn connect(to: &Transport) -> Self {
        Self(env().connect(to.identity().address).await.unwrap())
    }

    /// Has a link to `to`, as its `dial`th.
    async fn linked(to: &Transport, dial: u64) -> Self {
        let mut puppet = Self::connect(to).await;
        puppet.greet(to, dial).await.unwrap();
        puppet
    }

    async fn greet(&mut self, to: &Transport, dial: u64) -> HelloReply {
        let hello = Hello {
            from: PeerInfo { identity: identity("puppet", at(99)), cluster: None },
            wants: Some(LinkRequest { name: to.identity().name.clone(), lane: Lane::Calls, dial }),
        };
        self.write(&handshake::encode(VERSIONS, &hello)).await;
        handshake::read(&mut self.0).await.unwrap().unwrap()
    }

    async fn write(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).await.unwrap();
    }

    async fn say(&mut self, text: &str) {
        self.write(&framed(&[Frame::Whole(LinkService::Calls, text.as_bytes())])).await;
    }

    /// How long it takes the other end to hang up.
    async fn hangup(&mut self) -> Duration {
        let began = Instant::now();
        while self.0.read(&mut [0; 1024]).await.is_ok_and(|bytes| bytes > 0) {}
        began.elapsed()
    }
}

fn framed(frames: &[Frame<'_>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames.iter().for_each(|frame| frame.write(&mut bytes));
    bytes
}

#[derive(Debug, Clone, PartialEq)]
enum Event {
    Opened(u64),
    Message(u64, Bytes),
    Closed(u64),
}

/// Notes all that it is told. It answers `echo`, rejects `bad`, and panics at `panic`.
#[derive(Default)]
struct Recorder {
    events: Mutex<Vec<Event>>,
    links: Mutex<Vec<Link>>,
}

impl Recorder {
    fn on(transport: &Transport) -> Arc<Self> {
        let recorder = Arc::new(Self::default());
        transport.serve(LinkService::Calls, recorder.clone());
        recorder
    }

    fn events(&self) -> Vec<Event> {
        self.events.lock().clone()
    }

    fn messages(&self) -> Vec<Bytes> {
        let payload = |event| if let Event::Message(_, bytes) = event { Some(bytes) } else { None };
        self.events().into_iter().filter_map(payload).collect()
    }

    async fn received(&self, count: usize) -> Vec<Bytes> {
        until("the messages have arrived", || self.messages().len() >= count).await;
        self.messages()
    }
}

impl Receiver for Recorder {
    fn message(&self, link: &Link, payload: Bytes) -> Result<(), codec::Error> {
        match &payload[..] {
            b"bad" => return Err(codec::Error::new("bad")),
            b"panic" => panic!("a receiver's bug"),
            b"echo" => link.answer(LinkService::Calls, 0, "echoed".into()),
            _ => {}
        }
        self.events.lock().push(Event::Message(link.id(), payload));
        Ok(())
    }

    fn opened(&self, link: &Link) {
        self.links.lock().push(link.clone());
        self.events.lock().push(Event::Opened(link.id()));
    }

    fn closed(&self, link: &Link) {
        self.events.lock().push(Event::Closed(link.id()));
    }
}
