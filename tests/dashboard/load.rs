//! Callers that keep a node's pool `jobs` busy, at next to no cost in CPU time.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
};

use crate::harness::Client;

/// With the pool's two workers, these wait for longer than the architect's goal.
const CALLERS: usize = 16;
const JOB: &str = r#"{"sleep_ms": 100}"#;

/// Runs until it is dropped.
pub struct Load {
    stop: Arc<AtomicBool>,
    callers: Vec<JoinHandle<()>>,
}

impl Load {
    /// `prefix` is where the node's routes are mounted.
    pub fn start(prefix: &str, connect: impl Fn() -> Client) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let callers = (0..CALLERS).map(|_| {
            let (stop, mut client) = (stop.clone(), connect());
            let head = format!("POST {prefix}/v1/pools/jobs/run");
            thread::spawn(move || {
                while !stop.load(Relaxed) {
                    client.ask(&head, JOB);
                }
            })
        });
        Self { callers: callers.collect(), stop }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        self.callers.drain(..).for_each(|caller| drop(caller.join()));
    }
}
