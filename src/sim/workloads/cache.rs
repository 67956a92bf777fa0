//! Workloads and checks for the cache's tiers, and for splitting its shards.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::{
    cache::{LoadError, PARTS_MAX, Version},
    ids::Term,
    node::Node,
    shard::Directory,
    sim::{Operation, Simulation, check::Findings, inject_panic, scenario::ScenarioSpec},
};

const TIERS: &str = "cache_tiers";
const SPLITS: &str = "cache_split";

/// One in this many operations changes its key's source, and one in this many loads goes wrong.
const CHANGE_ONE_IN: u64 = 50;
const FAILURE_ONE_IN: u64 = 20;

const LOAD_TIME: Duration = Duration::from_millis(40);

/// Nodes take their steps in turn, so their clocks differ by up to one.
const CLOCK_SLACK: Duration = Duration::from_millis(50);

/// The writes to one key that are under way at once.
const BURST: usize = 4;

/// One in this many operations splits or merges the shards that its node leads, amid its writes.
const SPLIT_ONE_IN: u64 = 8;

/// Makes mailboxes fill at a rate that is cheap to simulate.
const OPERATION_COST: Duration = Duration::from_micros(500);

#[derive(Default)]
struct Observations {
    /// Of every node that has run.
    directories: Vec<Arc<Directory>>,
    /// What loaders read, by key: a number that only rises.
    source: BTreeMap<String, u64>,
    deletes: BTreeMap<String, Vec<Delete>>,
    /// Each key's greatest acknowledged version, and the term in which that write was sent.
    written: BTreeMap<String, (Version, Option<Term>)>,
    reads: u64,
    loads: u64,
    /// Splits and merges that found operations waiting.
    busy_changes: u64,
    freshness: Findings,
    order: Findings,
}

/// The cache has acknowledged that a key's source has changed.
struct Delete {
    at: SystemTime,
    term: Option<Term>,
    /// What the source held by then.
    number: u64,
}

type SharedObservations = Arc<Mutex<Observations>>;

impl Observations {
    /// The latest term of the key's shard. A failover may undo a write, so a read need reflect only
    /// the writes of its own term.
    fn term(&self, node: &Node, key: &str) -> Option<Term> {
        let shard = node.shard_of(key)?;
        self.directories.iter().filter_map(|it| Some(it.claim(shard)?.term)).max()
    }
}

pub(super) fn equip(mut simulation: Simulation, spec: &ScenarioSpec) -> Simulation {
    let observed = SharedObservations::default();

    let seen = observed.clone();
    let splits = spec.has_workload(SPLITS);
    simulation = simulation.on_start(async move |node: Node| {
        seen.lock().directories.push(node.shards().directory().clone());
        if splits {
            node.cache().simulate_cost(OPERATION_COST);
        }
        Ok::<_, String>(())
    });
    if spec.has_workload(TIERS) {
        let [seen, fresh, spared] = [(); 3].map(|()| observed.clone());
        simulation = simulation
            .workload(TIERS, async move |node, it| read_or_change(&node, it, &seen).await)
            .invariant("staleness_is_bounded", async move |_| {
                fresh.lock().freshness.verdict("read could be judged").map(drop)
            })
            .invariant("most_reads_spare_the_source", async move |_| {
                let Observations { reads, loads, .. } = *spared.lock();
                (loads * 2 < reads).then_some(()).ok_or(format!("{loads} loads for {reads} reads"))
            });
    }
    if splits {
        let seen = observed.clone();
        simulation = simulation
            .workload(SPLITS, async move |node, it| write_and_split(&node, it, &seen).await)
            .invariant("no_write_is_lost_or_reordered", async move |_| {
                let observed = observed.lock();
                match observed.busy_changes {
                    0 => Err("no shard was split or merged under load".into()),
                    _ => observed.order.verdict("call could be judged").map(drop),
                }
            });
    }
    simulation
}

/// An application that changes its database and then deletes the key, and reads through the tiers.
async fn read_or_change(
    node: &Node,
    Operation { key, random, .. }: Operation,
    observed: &SharedObservations,
) -> Result<(), LoadError> {
    let key = format!("tiers-{key}");
    let now = || node.actors().env().wall_clock();
    if random.is_multiple_of(CHANGE_ONE_IN) {
        let number =
            *observed.lock().source.entry(key.clone()).and_modify(|it| *it += 1).or_insert(1);
        let term = observed.lock().term(node, &key);
        node.cache().delete(&key).await?;
        observed.lock().deletes.entry(key).or_default().push(Delete { at: now(), term, number });
        return Ok(());
    }
    let load = async || {
        observed.lock().loads += 1;
        let number = observed.lock().source.get(&key).copied().unwrap_or(0);
        tokio::time::sleep(LOAD_TIME).await;
        match random / CHANGE_ONE_IN % (2 * FAILURE_ONE_IN) {
            0 => Err("the source is down"),
            1 => inject_panic(),
            _ => Ok(Some(number.to_le_bytes())),
        }
    };
    let horizon = now() - node.cache().near_status().staleness - CLOCK_SLACK;
    let value = node.cache().get_or_load(&key, None, load).await?;
    let read = value.and_then(|it| Some(u64::from_le_bytes(it[..].try_into().ok()?)));
    let observed = &mut *observed.lock();
    observed.reads += 1;
    let term = observed.term(node, &key);
    let binding = observed.deletes.get(&key).into_iter().flatten();
    let least = binding.filter(|it| it.at <= horizon && it.term == term).map(|it| it.number).max();
    if least.is_some() {
        let breach = || format!("{} read {read:?} for {key}, long after {least:?}", node.name());
        observed.freshness.note((read >= least).then_some(()).ok_or_else(breach));
    }
    Ok(())
}

async fn write_and_split(
    node: &Node,
    Operation { key, random, .. }: Operation,
    observed: &SharedObservations,
) -> Result<(), crate::cache::Error> {
    let key = format!("split-{key}");
    let cache = node.cache();
    let least = observed.lock().written.get(&key).copied();
    let found = cache.get(&key).await?.map(|entry| entry.version);
    let term = observed.lock().term(node, &key);
    if let Some((least, _)) = least.filter(|&(_, written_in)| written_in == term) {
        let breach = || format!("{key} had version {found:?} after {least} was acknowledged");
        observed.lock().order.note((found >= Some(least)).then_some(()).ok_or_else(breach));
    }

    let write = async |number: usize| {
        if number == BURST / 2 && random.is_multiple_of(SPLIT_ONE_IN) {
            let parts = [1, 1, 2, 3, 4, PARTS_MAX][(random / SPLIT_ONE_IN % 6) as usize];
            for load in cache.shard_loads() {
                let is_changed = load.parts != parts && cache.set_parts(load.shard, parts).is_ok();
                observed.lock().busy_changes += u64::from(is_changed && load.mailbox_depth > 0);
            }
        }
        cache.set(&key, number.to_string(), None).await
    };
    let writes = join_all((0..BURST).map(write)).await;
    let versions: Vec<_> = writes.iter().flatten().copied().collect();
    let observed = &mut *observed.lock();
    let breach = || format!("writes to {key} were applied in the order {versions:?}");
    observed.order.note(versions.is_sorted().then_some(()).ok_or_else(breach));
    if let Some(&last) = versions.last() {
        let known = observed.written.entry(key).or_insert((last, term));
        *known = (last, term).max(*known);
    }
    writes.into_iter().try_for_each(|written| written.map(drop))
}
