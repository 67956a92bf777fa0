//! Sends requests from one thread, as cheaply as it can, since it shares the machine with the nodes.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Buf;
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::harness::Node;

/// Below what three nodes let connect. With that many calls under way the sender falls behind, which
/// is reported.
const CALLS_MAX: usize = 3 * 4000;

/// Three times a call's deadline.
const PATIENCE: Duration = Duration::from_secs(15);

/// What the nodes' `Retry-After` says.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// One kind of request, to a number of keys in turn.
#[derive(Clone)]
pub struct Requests {
    /// The method and the path, with `{}` for the key.
    pub head: &'static str,
    pub body: Vec<u8>,
    /// No multiple of the number of nodes, so that each key is asked of every node.
    pub keys: usize,
}

/// How the requests are paced.
#[derive(Clone, Copy)]
pub enum Pace {
    /// Each caller waits for its answer, and after a refusal for as long as that asks.
    Callers(usize),
    /// So many a second, whatever becomes of the earlier ones.
    Rate(f64),
}

#[derive(Clone)]
pub struct Load(Arc<Shared>);

struct Shared {
    /// What comes before the key, and what comes after it.
    head: (String, String),
    body: Vec<u8>,
    keys: usize,
    /// Each node, with its idle connections.
    ports: Vec<(SocketAddr, Mutex<Vec<TcpStream>>)>,
    sent: AtomicUsize,
    succeeded: AtomicUsize,
    /// Callers pause while this many have succeeded.
    allowance: AtomicUsize,
    is_over: AtomicBool,
    /// Only these keys are tallied.
    is_tallied: Box<dyn Fn(usize) -> bool + Send + Sync>,
    tally: Mutex<Tally>,
}

pub struct Tally {
    pub statuses: BTreeMap<u16, usize>,
    pub unanswered: usize,
    /// Of the requests that succeeded.
    micros: Histogram<u64>,
}

impl Default for Tally {
    fn default() -> Self {
        Self { statuses: BTreeMap::new(), unanswered: 0, micros: Histogram::new(2).unwrap() }
    }
}

impl Tally {
    pub fn count(&self, status: u16) -> usize {
        self.statuses.get(&status).copied().unwrap_or(0)
    }

    pub fn succeeded(&self) -> usize {
        self.micros.len() as usize
    }

    pub fn sent(&self) -> usize {
        self.statuses.values().sum::<usize>() + self.unanswered
    }

    pub fn p99_millis(&self) -> f64 {
        self.micros.value_at_quantile(0.99) as f64 / 1e3
    }
}

/// Each call that is under way takes one, here and in a node, which gives clients half of its own.
pub fn allow_files() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(CALLS_MAX as u64 + 1024);
    if current.is_some_and(|current| current < wanted) {
        setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).unwrap();
    }
}

impl Load {
    pub fn new(nodes: &[Node], requests: Requests) -> Self {
        Self::tallying(nodes, requests, |_| true)
    }

    /// Sends to all keys, and tallies the answers of some.
    pub fn tallying(
        nodes: &[Node],
        Requests { head, body, keys }: Requests,
        is_tallied: impl Fn(usize) -> bool + Send + Sync + 'static,
    ) -> Self {
        let head = nodes[0].client().compose(&format!("{head}\nContent-Length: {}", body.len()));
        let (before, after) = head.split_once("{}").expect("the path has a place for the key");
        Self(Arc::new(Shared {
            head: (before.into(), after.into()),
            body,
            keys,
            ports: nodes.iter().map(|node| (node.http, Mutex::default())).collect(),
            sent: 0.into(),
            succeeded: 0.into(),
            allowance: usize::MAX.into(),
            is_over: false.into(),
            is_tallied: Box::new(is_tallied),
            tally: Mutex::default(),
        }))
    }

    /// The requests that have ever succeeded.
    pub fn succeeded(&self) -> usize {
        self.0.succeeded.load(Relaxed)
    }

    /// From now on callers pause once this many requests have ever succeeded.
    pub fn allow(&self, requests: usize) {
        self.0.allowance.store(requests, Relaxed);
    }

    /// Sends until `meanwhile` returns, and then waits for the last answers.
    pub fn during<T>(&self, pace: Pace, meanwhile: impl FnOnce() -> T) -> (Tally, T) {
        self.0.is_over.store(false, Relaxed);
        let shared = self.0.clone();
        let sender = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                match pace {
                    Pace::Callers(callers) => shared.closed_loop(callers).await,
                    Pace::Rate(rate) => shared.open_loop(rate).await,
                }
                shared.ports.iter().for_each(|(_, idle)| idle.lock().clear());
            });
        });
        let output = meanwhile();
        self.0.is_over.store(true, Relaxed);
        sender.join().unwrap();
        (std::mem::take(&mut *self.0.tally.lock()), output)
    }
}

impl Shared {
    async fn closed_loop(self: &Arc<Self>, callers: usize) {
        let caller = |this: Arc<Self>| async move {
            while !this.is_over.load(Relaxed) {
                if this.succeeded.load(Relaxed) >= this.allowance.load(Relaxed) {
                    sleep(Duration::from_millis(20)).await;
                } else if matches!(this.clone().call().await, None | Some(429 | 503)) {
                    sleep(RETRY_AFTER.mul_f64(1.0 + fastrand::f64() / 2.0)).await;
                }
            }
        };
        JoinSet::from_iter((0..callers).map(|_| caller(self.clone()))).join_all().await;
    }

    async fn open_loop(self: &Arc<Self>, rate: f64) {
        let mut calls = JoinSet::new();
        let mut sent = 0;
        let start = Instant::now();
        while !self.is_over.load(Relaxed) {
            while let Some(call) = calls.try_join_next() {
                call.unwrap();
            }
            let due = (start.elapsed().as_secs_f64() * rate) as usize;
            while sent < due && calls.len() < CALLS_MAX {
                calls.spawn(self.clone().call());
                sent += 1;
            }
            sleep(Duration::from_millis(1)).await;
        }
        calls.join_all().await;
    }

    /// Gives the answer's status, if there is one.
    async fn call(self: Arc<Self>) -> Option<u16> {
        let number = self.sent.fetch_add(1, Relaxed);
        let began = Instant::now();
        let status = timeout(PATIENCE, self.exchange(number)).await.ok().and_then(Result::ok);
        if (self.is_tallied)(number % self.keys) {
            let mut tally = self.tally.lock();
            match status {
                Some(status) => *tally.statuses.entry(status).or_default() += 1,
                None => tally.unanswered += 1,
            }
            if matches!(status, Some(200..300)) {
                tally.micros.record(began.elapsed().as_micros() as u64).unwrap();
                self.succeeded.fetch_add(1, Relaxed);
            }
        }
        status
    }

    async fn exchange(&self, number: usize) -> io::Result<u16> {
        let (address, idle) = &self.ports[number % self.ports.len()];
        // A node closes those that have been idle for long.
        let is_open = |stream: &TcpStream| {
            stream.try_read(&mut [0]).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock)
        };
        let kept = std::iter::from_fn(|| idle.lock().pop()).find(is_open);
        let mut stream = match kept {
            Some(stream) => stream,
            None => TcpStream::connect(address).await?,
        };
        let head = format!("{}{}{}", self.head.0, number % self.keys, self.head.1);
        stream.write_all_buf(&mut Buf::chain(head.as_bytes(), &self.body[..])).await?;
        let mut bytes = Vec::with_capacity(1024);
        loop {
            if stream.read_buf(&mut bytes).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let Some((status, stays_open)) = whole_answer(&bytes) else { continue };
            if stays_open {
                idle.lock().push(stream);
            }
            return Ok(status);
        }
    }
}

/// The status, and whether the connection stays open.
fn whole_answer(bytes: &[u8]) -> Option<(u16, bool)> {
    let (head, body) = str::from_utf8(bytes).ok()?.split_once("\r\n\r\n")?;
    let length: usize = match head.split_once("content-length: ") {
        Some((_, rest)) => rest.lines().next()?.parse().ok()?,
        None => 0,
    };
    let status: u16 = head.get(9..12)?.parse().ok()?;
    assert_eq!(head.contains("retry-after: 1"), matches!(status, 429 | 503), "{head}");
    (body.len() >= length).then(|| (status, !head.contains("connection: close")))
}
