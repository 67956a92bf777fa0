//! What an operator sees of the nodes while they are under load. It needs Linux.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{
    harness::{Client, Node},
    shared::Figure,
};

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// By then queues have filled, and the first calls have met their deadlines.
const WARM_SHARE: f64 = 1.0 / 3.0;

pub struct Watch {
    /// Each node's process, and a connection that was opened before the load.
    nodes: Vec<(i32, Client)>,
    elections_before: f64,
    /// The largest node's, in megabytes, by the time since the start.
    memory: Vec<(Duration, f64)>,
    unready: usize,
    slowest_health: Duration,
}

impl Watch {
    pub fn new(nodes: &mut [Node]) -> Self {
        let connect = |node: &mut Node| (node.process().id().as_raw_nonzero().get(), node.client());
        Self {
            elections_before: elections(nodes),
            nodes: nodes.iter_mut().map(connect).collect(),
            memory: Vec::new(),
            unready: 0,
            slowest_health: Duration::ZERO,
        }
    }

    pub fn keep(&mut self, nodes: &[Node], span: Duration) {
        let start = Instant::now();
        while start.elapsed() < span {
            let mut largest: f64 = 0.0;
            for (node, (process, client)) in nodes.iter().zip(&mut self.nodes) {
                // On a new connection, as a probe would.
                let asked = Instant::now();
                assert_eq!(node.client().ask("GET /healthz", "").status, 200);
                self.slowest_health = self.slowest_health.max(asked.elapsed());
                let readiness = client.ask("GET /readyz", "");
                if readiness.status != 200 {
                    self.unready += 1;
                    eprintln!("{} is not ready: {}", node.name, readiness.text());
                }
                largest = largest.max(resident_megabytes(*process));
            }
            self.memory.push((start.elapsed(), largest));
            sleep(LOOK_EVERY.min(span.saturating_sub(start.elapsed())));
        }
    }

    pub fn figures(&self, nodes: &mut [Node], span: Duration) -> Vec<Figure> {
        let peak = |share: f64| {
            let so_far = self.memory.iter().filter(|(at, _)| *at <= span.mul_f64(share));
            so_far.map(|(_, memory)| *memory).fold(self.memory[0].1, f64::max)
        };
        let elections = elections(nodes) - self.elections_before;
        if elections > 0.0 {
            nodes.iter_mut().for_each(|node| eprintln!("{}", node.process().stderr()));
        }
        let slowest_health = self.slowest_health.as_secs_f64() * 1e3;
        let mut figures = vec![
            Figure::new("elections, each of which ends a lease", elections, "").at_most(0.0),
            Figure::new("sightings of a node that is not ready", self.unready as f64, "")
                .at_most(0.0),
            Figure::new("slowest /healthz", slowest_health, "ms").at_most(1000.0),
        ];
        figures.extend((0..=3).map(|thirds| {
            let by = (span * thirds / 3).as_secs_f64();
            let memory = peak(f64::from(thirds) / 3.0);
            Figure::new(format!("peak memory of a node, by {by:.1} s"), memory, "MB")
        }));
        let growth = (peak(1.0) / peak(WARM_SHARE) - 1.0) * 100.0;
        figures.push(Figure::new("its growth after the first third", growth, "%").at_most(25.0));
        figures
    }
}

/// The most that any node has heard of.
fn elections(nodes: &[Node]) -> f64 {
    let count = |node: &Node| {
        let page = node.client().ask("GET /metrics?queues=false", "").text();
        let line = page.lines().find(|line| line.starts_with("greenroom_raft_elections_total"));
        line.and_then(|it| it.rsplit(' ').next()?.parse::<f64>().ok()).expect("it is a metric")
    };
    nodes.iter().map(count).fold(0.0, f64::max)
}

fn resident_megabytes(process: i32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|it| it.strip_prefix("VmRSS:")).expect("the node runs");
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}
