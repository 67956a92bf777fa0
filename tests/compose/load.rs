//! Clients that write through whichever node answers, and check every reply.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{
        Arc, RwLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use crate::{NODES, until};

/// Enough that every node leads some.
const COUNTERS: u64 = 16;

/// Above `actors.ask_timeout`, so that a live node answers first.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(8);

/// The nodes' published ports. One is closed here before its container gives it up, so that no
/// request reaches whoever gets it next.
#[derive(Clone)]
pub struct Ports {
    open: Arc<RwLock<BTreeMap<&'static str, SocketAddr>>>,
    token: String,
}

impl Ports {
    pub fn new(token: String) -> Self {
        Self { open: Arc::default(), token }
    }

    pub fn open(&self, node: &'static str, port: SocketAddr) {
        self.open.write().unwrap().insert(node, port);
    }

    pub fn close(&self, node: &str) {
        self.open.write().unwrap().remove(node);
    }

    /// The body of a 200. Each of `headers` ends in CRLF.
    pub fn ask(&self, node: &str, line: &str, headers: &str, body: &str) -> Result<String, String> {
        let failed = |error| format!("{node}: {line}: {error}");
        let open = self.open.read().unwrap();
        let port = *open.get(node).ok_or(format!("{node} is away"))?;
        let mut stream = TcpStream::connect_timeout(&port, ANSWER_TIMEOUT).map_err(failed)?;
        drop(open);
        let request = format!(
            "{line} HTTP/1.1\r\nHost: {port}\r\nAuthorization: Bearer {}\r\n{headers}\
             Connection: close\r\nContent-Length: {}\r\n\r\n{body}",
            self.token,
            body.len()
        );
        let mut answer = String::new();
        stream.set_read_timeout(Some(ANSWER_TIMEOUT)).map_err(failed)?;
        stream.write_all(request.as_bytes()).map_err(failed)?;
        stream.read_to_string(&mut answer).map_err(failed)?;
        match answer.split_once("\r\n\r\n") {
            Some((head, body)) if head.starts_with("HTTP/1.1 200") => Ok(body.into()),
            _ => Err(format!("{node}: {line}: {answer}")),
        }
    }
}

/// One writer for each counter, so that each reply has only one right value.
pub struct Load {
    shared: Arc<Shared>,
    writers: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    acknowledged: [AtomicU64; COUNTERS as usize],
    is_over: AtomicBool,
}

impl Load {
    pub fn start(ports: &Ports) -> Self {
        let shared = Arc::<Shared>::default();
        let writer = |counter| {
            let (ports, shared) = (ports.clone(), shared.clone());
            thread::spawn(move || write(&ports, &shared, counter as usize))
        };
        Self { writers: (0..COUNTERS).map(writer).collect(), shared }
    }

    pub fn acknowledged(&self) -> u64 {
        self.counts().iter().sum()
    }

    /// Waits until each counter has taken writes that began after this call.
    #[track_caller]
    pub fn write_to_every_counter(&self) {
        let before = self.counts();
        until(|| {
            assert!(!self.writers.iter().any(JoinHandle::is_finished), "a writer has failed");
            let now = self.counts();
            let have_risen = now.iter().zip(&before).all(|(now, before)| *now >= before + 4);
            have_risen.then_some(()).ok_or(format!("counts went from {before:?} to {now:?}"))
        });
    }

    /// The writes to each counter. None is left whose outcome is unknown.
    pub fn finish(mut self) -> Vec<u64> {
        self.shared.is_over.store(true, SeqCst);
        self.writers.drain(..).for_each(|writer| writer.join().unwrap());
        self.counts()
    }

    fn counts(&self) -> Vec<u64> {
        self.shared.acknowledged.iter().map(|it| it.load(SeqCst)).collect()
    }
}

pub fn value(reply: &str) -> u64 {
    serde_json::from_str::<serde_json::Value>(reply).unwrap()["value"].as_u64().unwrap()
}

fn write(ports: &Ports, shared: &Shared, counter: usize) {
    let line = format!("POST /v1/entities/counter/{counter}/add");
    let mut nodes = NODES.into_iter().cycle().skip(counter);
    while !shared.is_over.load(SeqCst) {
        let next = shared.acknowledged[counter].load(SeqCst) + 1;
        let key = format!("Idempotency-Key: {next}\r\n");
        let reply = until(|| ports.ask(nodes.next().unwrap(), &line, &key, r#"{"n": 1}"#));
        assert_eq!(value(&reply), next, "counter {counter} lost or repeated a write");
        shared.acknowledged[counter].store(next, SeqCst);
        // Paces the load, so that it leaves the machine to the nodes.
        thread::sleep(Duration::from_millis(200));
    }
}
