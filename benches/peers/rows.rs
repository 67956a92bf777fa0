//! The rows: the work of each, its peers and its target. Every side gets the same orders.

use std::time::Instant;

use crate::{
    rig::{Calls, Rig},
    shared::Options,
    sides::Side::{self, Actix, Erlang, Etcd, Kameo, Ractor, RactorCluster, Redis, Temporal},
};

/// Rows that one set of processes measures, in this order.
pub struct RowGroup {
    pub nodes: usize,
    pub rows: &'static [Row],
}

pub struct Row {
    pub id: &'static str,
    /// A rate's is `/s`. Of any other unit, less is better.
    pub unit: &'static str,
    /// The ratio is to the best of these.
    pub against: &'static [Side],
    /// These are only reported.
    pub beside: &'static [Side],
    pub target: Option<f64>,
    pub measure: fn(&mut Turn) -> f64,
}

const fn row(
    id: &'static str,
    unit: &'static str,
    against: &'static [Side],
    measure: fn(&mut Turn) -> f64,
) -> Row {
    Row { id, unit, against, beside: &[], target: None, measure }
}

impl Row {
    const fn beside(self, beside: &'static [Side]) -> Self {
        Self { beside, ..self }
    }

    const fn target(self, ratio: f64) -> Self {
        Self { target: Some(ratio), ..self }
    }

    pub fn peers(&self) -> impl Iterator<Item = Side> {
        self.against.iter().chain(self.beside).copied()
    }

    pub fn has(&self, side: Side) -> bool {
        side == Side::Greenroom || self.peers().any(|peer| peer == side)
    }

    /// Above 1 if `ours` is the better.
    pub fn ratio(&self, ours: f64, peer: f64) -> f64 {
        if self.unit == "/s" { ours / peer } else { peer / ours }
    }
}

const LIBRARIES: &[Side] = &[Actix, Ractor, Kameo];

const LOCAL: &[Row] = &[
    row("tell", "ns", &[Actix], |it| it.messages("tell", "")).target(1.8),
    row("tell_threads", "ns", LIBRARIES, |it| it.messages("tell_threads", "")).target(4.0),
    row("tell_many", "ns", LIBRARIES, |it| it.messages("tell_many", " 64")),
    row("ask", "ns", &[Ractor, Kameo], |it| it.asks()).beside(&[Actix]).target(1.4),
    row("ring", "ns", &[Actix], |it| it.messages("ring", " 1000")).beside(&[Erlang]).target(1.0),
];

/// Apart from the others, since memory is measured in a heap that nothing has used.
const SPAWNING: &[Row] = &[
    row("spawn", "µs", &[Erlang, Kameo, Ractor], |it| it.spawn()[0] / 1e3)
        .beside(&[Actix])
        .target(2.5),
    row("idle_bytes", "B", &[Erlang], |it| it.spawn()[1]).beside(LIBRARIES).target(2.0),
];

const REMOTE: &[Row] = &[
    row("remote_tell", "/s", &[Erlang], |it| it.remote_tell()).target(2.0),
    row("remote_ask", "/s", &[Erlang, RactorCluster], |it| it.capacity(Turn::echoes)).target(4.0),
    row("remote_latency", "µs", &[Erlang], |it| it.latency(Turn::echoes))
        .beside(&[RactorCluster])
        .target(1.0),
    row("remote_p99_at_50", "µs", &[RactorCluster], |it| it.p99(Turn::echoes, 0.5)),
    row("remote_p99_at_90", "µs", &[RactorCluster], |it| it.p99(Turn::echoes, 0.9)),
];

const CACHE: &[Row] = &[row("cache_get", "/s", &[Redis], |it| it.cache_get()).target(1.0)];

const DURABLE: &[Row] = &[
    row("durable_writes", "/s", &[Etcd], |it| it.capacity(Turn::writes)).target(4.0),
    row("durable_latency", "ms", &[Etcd], |it| it.latency(Turn::writes) / 1e3).target(1.0),
    row("durable_p99_at_50", "ms", &[Etcd], |it| it.p99(Turn::writes, 0.5) / 1e3),
    row("durable_p99_at_90", "ms", &[Etcd], |it| it.p99(Turn::writes, 0.9) / 1e3),
    row("failover", "s", &[Etcd], |it| it.failover()).target(1.0),
];

const SAGAS: &[Row] = &[row("sagas", "/s", &[Temporal], |it| it.sagas()).target(200.0)];

pub const STAGES: [RowGroup; 6] = [
    RowGroup { nodes: 1, rows: LOCAL },
    RowGroup { nodes: 1, rows: SPAWNING },
    RowGroup { nodes: 2, rows: REMOTE },
    RowGroup { nodes: 2, rows: CACHE },
    RowGroup { nodes: 3, rows: DURABLE },
    RowGroup { nodes: 3, rows: SAGAS },
];

/// One side's part in one round of a stage.
pub struct Turn<'a> {
    rig: Rig,
    options: &'a Options,
    round: usize,
    /// The milliseconds of each load.
    span: u64,
    capacity: Option<f64>,
}

/// Runs a `closed` loop of so many callers, or an `open` one at such a rate, for some milliseconds.
type Work<'a> = fn(&mut Turn<'a>, &str, u64, u64) -> Calls;

impl<'a> Turn<'a> {
    pub fn new(rig: Rig, options: &'a Options, round: usize, span: u64) -> Self {
        Self { rig, options, round, span, capacity: None }
    }

    fn messages(&mut self, verb: &str, rest: &str) -> f64 {
        self.rig.ask(&format!("{verb} {}{rest}", self.options.pick(2_000_000, 16_000)))[0]
    }

    fn asks(&mut self) -> f64 {
        self.rig.ask(&format!("ask {}", self.options.pick(500_000, 2000)))[0]
    }

    fn spawn(&mut self) -> Vec<f64> {
        self.rig.ask_once(&format!("spawn {}", self.options.pick(200_000, 2000)))
    }

    fn warm_up(&self) -> u64 {
        self.span / 5
    }

    fn remote_tell(&mut self) -> f64 {
        self.rig.ask(&format!("remote_tell {}", self.warm_up()));
        Calls::of(&[self.rig.ask(&format!("remote_tell {}", self.span))]).per_second
    }

    fn echoes(&mut self, how: &str, amount: u64, millis: u64) -> Calls {
        self.rig.load(1, &format!("{how} echo 0"), amount, millis)
    }

    fn keys(&self) -> u64 {
        self.options.pick(4096, 128)
    }

    fn writes(&mut self, how: &str, amount: u64, millis: u64) -> Calls {
        let calls = self.rig.write(how, self.keys(), amount, millis);
        self.rig.check_writes(self.keys());
        calls
    }

    fn capacity(&mut self, work: Work<'a>) -> f64 {
        let callers = self.options.pick(256, 16);
        let capacity = self.capacity.unwrap_or_else(|| {
            work(self, "closed", callers, self.warm_up());
            work(self, "closed", callers, self.span).per_second
        });
        *self.capacity.insert(capacity)
    }

    fn latency(&mut self, work: Work<'a>) -> f64 {
        work(self, "closed", 1, self.span * 2 / 3).p50_micros
    }

    /// At a `share` of what this side has just shown that it can do.
    fn p99(&mut self, work: Work<'a>, share: f64) -> f64 {
        let rate = (self.capacity(work) * share).ceil() as u64;
        work(self, "open", rate, self.span).p99_micros
    }

    fn cache_get(&mut self) -> f64 {
        let keys = self.keys();
        let in_flight = self.options.pick(800, 32);
        self.rig.ask(&format!("fill cache {keys}"));
        let work = format!("closed cache {keys}");
        self.rig.load(1, &work, in_flight, self.warm_up());
        self.rig.load(1, &work, in_flight, self.span).per_second
    }

    /// Each of our nodes leads a third of the keys, so they take turns to die.
    fn failover(&mut self) -> f64 {
        // Few enough to be written at once, and enough to be on nearly every shard.
        let some = self.keys().min(256);
        self.writes("closed", 1, self.warm_up());
        let count = format!("count items {}", self.keys());
        let before = self.rig.ask(&count);
        let victim = if self.rig.servers.is_empty() {
            self.rig.callers.remove(self.round % self.rig.callers.len())
        } else {
            let leader = self.rig.ask("leave leader")[0];
            self.rig.servers.remove(leader as usize)
        };
        let killed = Instant::now();
        victim.kill();
        self.rig.ask(&format!("recover items {some}"));
        let seconds = killed.elapsed().as_secs_f64();
        for (key, (before, after)) in (0..).zip(before.into_iter().zip(self.rig.ask(&count))) {
            // A write whose outcome was unknown may have been applied too.
            let is_right = if key < some { after > before } else { after == before };
            assert!(is_right, "key {key} had {before} writes, and has {after}");
        }
        seconds
    }

    /// Our warm-up is at full load, for the architect to grow the pools of workers. Temporal has
    /// none to grow, and would take many seconds to finish that many sagas.
    fn sagas(&mut self) -> f64 {
        let callers = self.options.pick(64, 6);
        let first = if self.rig.servers.is_empty() { callers } else { 4 };
        self.rig.load(usize::MAX, "closed sagas 0", first, self.span * 4 / 3);
        self.rig.load(usize::MAX, "closed sagas 0", callers, self.span * 4).per_second
    }
}
