//! Carries all gossip and all connections between the nodes, as [`Links`] allows.
//!
//! Each node advertises a port of this proxy. A datagram's sender is known by its source port, and
//! a connection's dialer by the name in its handshake. Anything else is dropped.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use serde::Deserialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpSocket, TcpStream, UdpSocket,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};

use super::links::Links;
use crate::{
    actor::Backoff,
    codec::cbor,
    sim::names::{Link, node_name},
};

/// The size of a socket's buffer, roughly, and of the largest datagram.
const CHUNK_BYTES: usize = 64 * 1024;

/// Reads on their way in one direction. Beyond it the sender waits, as for a full window.
const CHUNKS_MAX: usize = 256;

/// Delayed datagrams on their way to one node. Beyond it they are lost, as in a full queue.
const DATAGRAMS_MAX: usize = 4096;

/// A node sends its handshake at once, unless it has been paused.
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);

/// A port that is free for TCP is nearly always free for UDP.
const BIND_TRIES: usize = 100;

/// Connections that wait to be accepted, as for a listener of tokio.
const BACKLOG: u32 = 1024;

/// Stops when it is dropped.
pub(super) struct Proxy {
    /// By node: the address that it must advertise.
    pub(super) advertised: Vec<SocketAddr>,
    _tasks: JoinSet<()>,
}

struct ProxyState {
    links: Arc<Links>,
    /// By node: where it really listens.
    listening: Vec<SocketAddr>,
    gossip: Vec<UdpSocket>,
}

impl Proxy {
    pub(super) async fn start(links: Arc<Links>, listening: Vec<SocketAddr>) -> io::Result<Self> {
        let mut advertised = Vec::new();
        let mut listeners = Vec::new();
        let mut gossip = Vec::new();
        for _ in &listening {
            let (tcp, udp) = bind_free_port().await?;
            advertised.push(tcp.local_addr()?);
            listeners.push(tcp.listen(BACKLOG)?);
            gossip.push(udp);
        }
        let shared = Arc::new(ProxyState { links, listening, gossip });
        let mut tasks = JoinSet::new();
        for (to, listener) in listeners.into_iter().enumerate() {
            tasks.spawn(connections(shared.clone(), listener, to));
            tasks.spawn(datagrams(shared.clone(), to));
        }
        Ok(Self { advertised, _tasks: tasks })
    }
}

/// Binds one port of loopback for both protocols. The TCP socket does not listen yet.
pub(super) async fn bind_free_port() -> io::Result<(TcpSocket, UdpSocket)> {
    for _ in 0..BIND_TRIES {
        let tcp = TcpSocket::new_v4()?;
        tcp.set_reuseaddr(true)?;
        tcp.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        if let Ok(udp) = UdpSocket::bind(tcp.local_addr()?).await {
            return Ok((tcp, udp));
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}

async fn datagrams(shared: Arc<ProxyState>, to: usize) {
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut travelling = JoinSet::new();
    let mut retries = Backoff::BRIEF.retries(to as u64);
    loop {
        let Ok((size, source)) = shared.gossip[to].recv_from(&mut buffer).await else {
            retries.wait().await;
            continue;
        };
        while travelling.try_join_next().is_some() {}
        if let Some(from) = shared.listening.iter().position(|&back| back == source)
            && let Some(delay) = shared.links.datagram((from, to))
            && travelling.len() < DATAGRAMS_MAX
        {
            let shared = shared.clone();
            let datagram = buffer[..size].to_vec();
            travelling.spawn(async move {
                wait_until(Instant::now() + delay).await;
                // From the address that the sender advertises, so that the answer passes here too.
                let _ = shared.gossip[from].send_to(&datagram, shared.listening[to]).await;
            });
        }
    }
}

async fn connections(shared: Arc<ProxyState>, listener: TcpListener, to: usize) {
    let mut open = JoinSet::new();
    // Keeps a lack of file descriptors from becoming a busy loop.
    let mut retries = Backoff::BRIEF.retries(to as u64);
    loop {
        match listener.accept().await {
            Ok((dialer, _)) => drop(open.spawn(carry(shared.clone(), dialer, to))),
            Err(_) => retries.wait().await,
        }
        while open.try_join_next().is_some() {}
    }
}

async fn carry(shared: Arc<ProxyState>, mut dialer: TcpStream, to: usize) -> io::Result<()> {
    let (name, hello) = timeout(HELLO_TIMEOUT, read_hello(&mut dialer)).await??;
    let from = (0..shared.listening.len()).find(|&node| node_name(node).as_str() == name);
    let from = from.ok_or(io::ErrorKind::InvalidData)?;
    let links = &*shared.links;
    // SYN, its answer, and then the handshake.
    let opening = async {
        for link in [(from, to), (to, from), (from, to)] {
            wait_until(Instant::now() + links.segment(link)).await;
            links.open(link).await;
        }
    };
    tokio::select! {
        biased;
        () = opening => {}
        // A dialer says no more until it has an answer, so it has given up.
        _ = dialer.read_u8() => return Ok(()),
    }
    let mut listener = TcpStream::connect(shared.listening[to]).await?;
    dialer.set_nodelay(true)?;
    listener.set_nodelay(true)?;
    listener.write_all(&hello).await?;
    let (near_in, near_out) = dialer.split();
    let (far_in, far_out) = listener.split();
    tokio::join!(
        pump(links, (from, to), near_in, far_out),
        pump(links, (to, from), far_in, near_out)
    );
    Ok(())
}

/// The dialer's name, and the bytes that were read. The preamble is the same in every release.
async fn read_hello(dialer: &mut TcpStream) -> io::Result<(String, Vec<u8>)> {
    #[derive(Deserialize)]
    struct Hello {
        from: Party,
    }
    #[derive(Deserialize)]
    struct Party {
        identity: Identity,
    }
    #[derive(Deserialize)]
    struct Identity {
        name: String,
    }
    let mut preamble = [0; 14];
    dialer.read_exact(&mut preamble).await?;
    let [.., low, high] = preamble;
    let mut body = vec![0; u16::from_le_bytes([low, high]).into()];
    dialer.read_exact(&mut body).await?;
    let hello: Hello = cbor::decode(&body).map_err(|_| io::ErrorKind::InvalidData)?;
    Ok((hello.from.identity.name, [&preamble[..], &body].concat()))
}

/// One direction. A cut holds its bytes, and its end, until the healing, as TCP would.
async fn pump(links: &Links, link: Link, mut source: ReadHalf<'_>, mut sink: WriteHalf<'_>) {
    let (sender, mut travelling) = mpsc::channel(CHUNKS_MAX);
    let read = async move {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(size @ 1..) = source.read(&mut buffer).await {
            let due = Instant::now() + links.segment(link);
            if sender.send((due, buffer[..size].to_vec())).await.is_err() {
                break;
            }
        }
    };
    let write = async move {
        while let Some((due, bytes)) = travelling.recv().await {
            wait_until(due).await;
            links.open(link).await;
            if sink.write_all(&bytes).await.is_err() {
                return;
            }
        }
        links.open(link).await;
        let _ = sink.shutdown().await;
    };
    tokio::join!(read, write);
}

/// A timer would round no delay at all up to a millisecond.
async fn wait_until(due: Instant) {
    if due > Instant::now() {
        sleep_until(due).await;
    }
}
