//! Runs `greenroom` processes on free loopback ports. The cluster benchmark shares this.

mod client;
mod cluster;
pub mod process;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

pub use self::{
    client::Client,
    cluster::{Cluster, Node},
    process::{Process, greenroom},
};

/// Far beyond any wait that ends at all, even in a debug build on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(150);

/// Tries until `look` succeeds. Its error says how things stand.
#[track_caller]
pub fn until<T>(mut look: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match look() {
            Ok(found) => return found,
            Err(state) => assert!(start.elapsed() < PATIENCE, "waited in vain: {state}"),
        }
        sleep(Duration::from_millis(25));
    }
}
