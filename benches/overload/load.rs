//! Sends requests from one thread, as cheaply as it can, since it shares the machine with the nodes.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::harness::Node;

/// Three times what a node works on at once, and below what it lets connect. With that many calls
/// under way the sender falls behind, which is reported.
const CALLS_MAX: usize = 3 * 3000;

/// Three times a call's deadline.
const PATIENCE: Duration = Duration::from_secs(15);

/// The requests are composed beforehand, and sent in turn. Their number is no multiple of the
/// nodes', so each goes to every node.
const REQUESTS: usize = 1000;

pub struct Load(Arc<Shared>);

struct Shared {
    requests: Vec<Vec<u8>>,
    /// Each node, with its idle connections.
    ports: Vec<(SocketAddr, Mutex<Vec<TcpStream>>)>,
    tally: Mutex<Tally>,
}

#[derive(Default)]
pub struct Tally {
    pub statuses: BTreeMap<u16, usize>,
    pub unanswered: usize,
}

impl Tally {
    pub fn count(&self, status: u16) -> usize {
        self.statuses.get(&status).copied().unwrap_or(0)
    }
}

/// Each call that is under way takes one.
pub fn allow_files() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(CALLS_MAX as u64 + 1024);
    if current.is_some_and(|current| current < wanted) {
        setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).unwrap();
    }
}

impl Load {
    pub fn new(nodes: &[Node], work: fn(usize) -> (String, &'static str)) -> Self {
        let client = nodes[0].client();
        let request = |(head, body): (String, &str)| {
            (client.compose(&format!("{head}\nContent-Length: {}", body.len())) + body).into_bytes()
        };
        Self(Arc::new(Shared {
            requests: (0..REQUESTS).map(work).map(request).collect(),
            ports: nodes.iter().map(|node| (node.http, Mutex::default())).collect(),
            tally: Mutex::default(),
        }))
    }

    /// Each caller sends its next request when it has the answer to its last.
    pub fn closed_loop(&self, callers: usize, span: Duration) -> Tally {
        let start = Instant::now();
        let caller = |first: usize| async move {
            for number in (first..).step_by(callers).take_while(|_| start.elapsed() < span) {
                self.0.clone().call(number).await;
            }
        };
        self.run(async { drop(join_all((0..callers).map(caller)).await) })
    }

    /// Sends `rate` requests a second, whether or not the earlier ones have been answered.
    pub fn open_loop(&self, rate: f64, span: Duration) -> Tally {
        self.run(async {
            let mut calls = JoinSet::new();
            let mut sent = 0;
            let start = Instant::now();
            while start.elapsed() < span {
                while calls.try_join_next().is_some() {}
                let due = (start.elapsed().as_secs_f64() * rate) as usize;
                while sent < due && calls.len() < CALLS_MAX {
                    calls.spawn(self.0.clone().call(sent));
                    sent += 1;
                }
                sleep(Duration::from_millis(1)).await;
            }
            calls.join_all().await;
        })
    }

    fn run(&self, load: impl Future<Output = ()>) -> Tally {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(load);
        for (_, idle) in &self.0.ports {
            idle.lock().clear();
        }
        std::mem::take(&mut *self.0.tally.lock())
    }
}

impl Shared {
    async fn call(self: Arc<Self>, number: usize) {
        let answer = timeout(PATIENCE, self.exchange(number)).await;
        let mut tally = self.tally.lock();
        match answer {
            Ok(Ok(status)) => *tally.statuses.entry(status).or_default() += 1,
            _ => tally.unanswered += 1,
        }
    }

    async fn exchange(&self, number: usize) -> io::Result<u16> {
        let (address, idle) = &self.ports[number % self.ports.len()];
        let kept = idle.lock().pop();
        let mut stream = match kept {
            Some(stream) => stream,
            None => TcpStream::connect(address).await?,
        };
        stream.write_all(&self.requests[number % REQUESTS]).await?;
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
    let length: usize = head.split_once("content-length: ")?.1.lines().next()?.parse().ok()?;
    let status: u16 = head.get(9..12)?.parse().ok()?;
    assert_eq!(head.contains("retry-after: "), matches!(status, 429 | 503), "{head}");
    (body.len() >= length).then(|| (status, !head.contains("connection: close")))
}
