//! A real process, with its allocator, under `architect.memory_limit`.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
};

use crate::harness::{Cluster, until};

const MIB: u64 = 1024 * 1024;

#[test]
fn reading_distinct_rooms_keeps_a_node_within_its_limit_and_what_that_costs_is_shown() {
    // What a node takes at rest differs between builds and machines.
    let at_rest = Cluster::start(1, &[]).nodes[0].status().nodes[0].memory_bytes;
    let limit = (at_rest + 24 * MIB) * 100 / 85;
    let mut cluster =
        Cluster::start(1, &[("GREENROOM_ARCHITECT_MEMORY_LIMIT", &limit.to_string())]);
    let node = &cluster.nodes[0];
    let next_room = AtomicU64::new(0);
    let is_over = AtomicBool::new(false);
    let read = || {
        let mut client = node.client();
        while !is_over.load(Relaxed) {
            let room = next_room.fetch_add(1, Relaxed);
            let answer = client.ask(&format!("POST /v1/entities/room/{room}/get"), "");
            assert!(matches!(answer.status, 200 | 429 | 503 | 504), "{}", answer.text());
        }
    };
    let mut client = node.client();
    let mut largest = 0;
    thread::scope(|scope| {
        let _ending = Ending(&is_over);
        (0..4).for_each(|_| _ = scope.spawn(read));
        until(|| {
            let own = client.json("GET /v1/cluster", "")["nodes"][0].take();
            largest = largest.max(own["memory_bytes"].as_u64().unwrap());
            assert!(largest <= limit, "{largest} of {limit} bytes");
            // Whether any is refused depends on how fast this machine reads.
            (own["dropped_states"].as_u64().unwrap() >= 1000).then_some(()).ok_or(own.to_string())
        });
    });
    cluster.nodes[0].process().says("memory is short");
}

/// Stops the readers, even if the test fails.
struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
