//! The rows: the work of each, its peers and its target. Every side gets the same orders.

use std::time::{Duration, Instant};

use crate::{
    rig::{Calls, Rig},
    shared::Options,
    sides::{
        Setup,
        Side::{self, Actix, Dbos, Erlang, Etcd, Kameo, Ractor, RactorCluster, Redis, Temporal},
    },
};

/// Rows that one set of processes measures, in this order.
pub struct RowGroup {
    pub setup: Setup,
    /// By default.
    pub rounds: usize,
    pub rows: &'static [Row],
}

const fn group(nodes: usize, rows: &'static [Row]) -> RowGroup {
    RowGroup { setup: Setup { nodes, sync_delay: Duration::ZERO, settings: &[] }, rounds: 5, rows }
}

impl RowGroup {
    /// As on a cloud's disk.
    const fn with_slow_syncs(mut self) -> Self {
        self.setup.sync_delay = Duration::from_millis(2);
        self
    }

    /// One round, in which idempotency keys expire.
    const fn long(mut self) -> Self {
        self.setup.settings = &[("GREENROOM_ENTITIES_KEY_RETENTION", "20s")];
        self.rounds = 1;
        self
    }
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
    row("durable_writes", "/s", &[Etcd], |it| it.capacity(Turn::writes)).target(5.0),
    row("durable_latency", "ms", &[Etcd], |it| it.latency(Turn::writes) / 1e3).target(2.0),
    row("durable_p99_at_50", "ms", &[Etcd], |it| it.p99(Turn::writes, 0.5) / 1e3).target(1.0),
    row("durable_p99_at_90", "ms", &[Etcd], |it| it.p99(Turn::writes, 0.9) / 1e3),
    row("durable_2048", "/s", &[Etcd], |it| it.many_writers()),
    row("failover", "s", &[Etcd], |it| it.failover()).target(1.0),
];

const STEADY: &[Row] = &[row("durable_steady", "/s", &[Etcd], |it| it.steady_writes()).target(3.0)];

const SLOW_DURABLE: &[Row] = &[
    row("slow_durable_writes", "/s", &[Etcd], |it| it.capacity(Turn::writes)),
    row("slow_durable_2048", "/s", &[Etcd], |it| it.many_writers()),
];

const ENGINES: &[Side] = &[Temporal, Dbos];

const SAGAS: &[Row] = &[
    row("sagas", "/s", ENGINES, |it| it.sagas(64)).target(20.0),
    row("sagas_1024", "/s", ENGINES, |it| it.sagas(1024)),
];

const SLOW_SAGAS: &[Row] = &[
    row("slow_sagas", "/s", &[Dbos], |it| it.sagas(64)),
    row("slow_sagas_1024", "/s", &[Dbos], |it| it.sagas(1024)),
];

pub const STAGES: [RowGroup; 9] = [
    group(1, LOCAL),
    group(1, SPAWNING),
    group(2, REMOTE),
    group(2, CACHE),
    group(3, DURABLE),
    group(3, STEADY).long(),
    group(3, SLOW_DURABLE).with_slow_syncs(),
    group(3, SAGAS),
    group(3, SLOW_SAGAS).with_slow_syncs(),
];

/// One side's part in one round of a stage.
pub struct Turn<'a> {
    rig: Rig,
    side: Side,
    sync_delay: Duration,
    options: &'a Options,
    round: usize,
    /// The milliseconds of each load.
    span: u64,
    capacity: Option<f64>,
}

/// Runs a `closed` loop of so many callers, or an `open` one at such a rate, for some milliseconds.
type Work<'a> = fn(&mut Turn<'a>, &str, u64, u64) -> Calls;

impl<'a> Turn<'a> {
    pub fn new(side: Side, setup: Setup, options: &'a Options, round: usize, span: u64) -> Self {
        let Setup { sync_delay, .. } = setup;
        Self { rig: side.start(setup), side, sync_delay, options, round, span, capacity: None }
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
        assert!(calls.p50_micros >= self.sync_delay.as_micros() as f64, "writes are not synced");
        calls
    }

    fn many_writers(&mut self) -> f64 {
        let callers = self.options.pick(2048, 64);
        self.writes("closed", callers, self.warm_up());
        self.writes("closed", callers, self.span * 2).per_second
    }

    /// For so long that idempotency keys expire, and stores compact.
    fn steady_writes(&mut self) -> f64 {
        let keys = self.options.pick(1_000_000, 1000);
        let millis = self.span * self.options.pick(60, 2);
        let calls = self.rig.write("closed keyed", keys, self.options.pick(256, 16), millis);
        self.rig.check_writes(keys);
        calls.per_second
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

    /// At a `share` of what this side has just shown that it can do, and for so long that one stall
    /// does not decide it.
    fn p99(&mut self, work: Work<'a>, share: f64) -> f64 {
        let rate = (self.capacity(work) * share).ceil() as u64;
        work(self, "open", rate, self.options.pick(self.span * 20 / 3, self.span)).p99_micros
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

    /// Our warm-up is at full load, for the architect to grow the pools of workers.
    fn sagas(&mut self, callers: u64) -> f64 {
        if self.side != Side::Greenroom {
            return self.best_sagas();
        }
        let callers = self.options.pick(callers, callers / 10);
        self.run_sagas(callers, self.span * 4 / 3);
        self.run_sagas(callers, self.span * 4)
    }

    /// A peer's figure is that of its best number of callers.
    fn best_sagas(&mut self) -> f64 {
        let best = self.capacity.unwrap_or_else(|| {
            self.run_sagas(4, self.span * 4 / 3);
            let counts = self.options.pick(&[4, 16, 64][..], &[6]);
            counts.iter().map(|&it| self.run_sagas(it, self.span * 2)).fold(0.0, f64::max)
        });
        *self.capacity.insert(best)
    }

    fn run_sagas(&mut self, callers: u64, millis: u64) -> f64 {
        self.rig.load(usize::MAX, "closed sagas 0", callers, millis).per_second
    }
}
