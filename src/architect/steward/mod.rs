//! The architect's part on its own node: it takes snapshots for the local rules, and carries out
//! their changes.

mod report;

use std::convert::Infallible;

use tokio::time::Instant;

use super::{
    Means,
    cluster::summary::{LISTED_MAX, Summary},
    governor::{Fleet, Governed, Governor},
    levers::Sizing,
    local::{
        advice::{self, Advice, Gauge, LARGE},
        alarms::{self, Alarms},
        memory::{self, Memory},
        near_cache::{self, NearCache},
        schedulers::{self, Schedulers},
        supervisors::{self, Supervisor},
        tables::{self, Table},
    },
    senses::{self, Senses},
};
use crate::actor::{self, Usage};

/// Reading the size of the process takes a millisecond, so unless memory is short it is read only
/// in one step of this many.
const MEMORY_EVERY: u32 = 5;

/// What an idle actor takes, by the benchmark.
const ACTOR_BYTES: u64 = 1500;

pub(super) struct Steward {
    senses: Senses,
    steps: u32,
    sizings: [Sizing; 3],
    schedulers: Governed<Schedulers>,
    alarms: Governed<Alarms>,
    memory: (Governed<Memory>, memory::Snapshot),
    advice: Governed<Advice>,
    near_cache: Governed<NearCache>,
    tables: Fleet<Table>,
    supervisors: Fleet<Supervisor>,
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

async fn no_change(never: &Infallible) -> Result<(), String> {
    match *never {}
}

impl Steward {
    pub(super) fn new(means: &Means) -> Self {
        Self {
            senses: Senses::default(),
            steps: 0,
            sizings: [
                Sizing::new(means.pools.clone()),
                Sizing::new(means.pipelines.clone()),
                Sizing::new(means.resources.clone()),
            ],
            schedulers: Governed::default(),
            alarms: Governed::default(),
            memory: Default::default(),
            advice: Governed::default(),
            near_cache: Governed::default(),
            tables: Fleet::default(),
            supervisors: Fleet::default(),
        }
    }

    /// The fast loop.
    pub(super) async fn size(&mut self, means: &Means, (governor, now): (&mut Governor, Instant)) {
        let usages = means.actors.take_usage();
        let schedulers = means.actors.schedulers();
        for sizing in &mut self.sizings {
            sizing.step(&usages, schedulers, (governor, now)).await;
        }
        // Actors leave a scheduler that was removed when they next have work.
        for usage in usages.iter().filter(|usage| usage.scheduler >= schedulers) {
            usage.mover.iter().for_each(|mover| mover.move_to(usage.id as usize % schedulers));
        }
        self.senses.add(usages);
    }

    pub(super) async fn step(
        &mut self,
        means: &Means,
        (governor, now): (&mut Governor, Instant),
    ) -> Summary {
        let status = means.actors.status();
        let reads = means.shards.directory().take_reads().collect();
        self.senses.read(&status, means.actors.latencies(), reads, now);
        let actors = self.senses.actors();
        self.govern_schedulers(means, &status, &actors, (governor, now)).await;
        let mailboxes = self.raise_alarms(means, &status, (governor, now)).await;
        let is_due = self.steps.is_multiple_of(MEMORY_EVERY);
        self.steps = self.steps.wrapping_add(1);
        if is_due || self.memory.0.rule.share(&self.memory.1) > governor.config.memory {
            self.govern_memory(means, &status, &mailboxes, (governor, now)).await;
        }
        self.govern_cache(means, (governor, now)).await;

        let supervisors = means.actors.partitioned().into_iter().map(|it| {
            let snapshot = supervisors::Snapshot {
                name: it.name.clone(),
                min: it.min,
                max: it.max,
                partitions: it.partitions.len(),
                children: it.total.children,
                fullest: it
                    .partitions
                    .iter()
                    .map(|partition| partition.children)
                    .max()
                    .unwrap_or(0),
                escalations: it.total.escalations,
                bystanders: it.total.bystanders,
            };
            (it.name, snapshot)
        });
        let resize = |it: &supervisors::Snapshot, count: &usize| {
            means.actors.resize_partitioned(&it.name, *count).map_err(text)
        };
        self.supervisors.step(supervisors, (governor, now), resize).await;
        self.summary(means, &status, &actors, &governor.config)
    }

    async fn govern_schedulers(
        &mut self,
        means: &Means,
        status: &actor::Status,
        actors: &[(Usage, f64)],
        turn: (&mut Governor, Instant),
    ) {
        let online = means.actors.schedulers();
        let (movable, movers) = senses::movable(actors);
        let snapshot = schedulers::Snapshot {
            utilisations: (0..online).map(|index| self.senses.utilisation(index)).collect(),
            latest: self.senses.latest_utilisation(online),
            run_queue: status.schedulers.iter().map(|it| it.run_queue).sum(),
            messages_per_second: self.senses.messages_per_second(),
            movable,
            at_start: means.actors.config().schedulers,
            max: means.actors.config().schedulers_max,
        };
        let act = async |change: &schedulers::Change| {
            if change.count != means.actors.schedulers() {
                means.actors.set_schedulers(change.count).map_err(text)?;
                self.sizings.iter().for_each(Sizing::respread);
            }
            for (actor, _, to) in &change.moves {
                movers.get(actor).inspect(|mover| mover.move_to(*to));
            }
            Ok(())
        };
        self.schedulers.step(&snapshot, turn, true, act).await;
    }

    /// Returns the mailboxes that are worth watching.
    async fn raise_alarms(
        &mut self,
        means: &Means,
        status: &actor::Status,
        turn: (&mut Governor, Instant),
    ) -> Vec<alarms::Mailbox> {
        let config = &turn.0.config;
        let floor = Gauge::Mailbox(String::new()).floor();
        let queues = means.actors.queues(|depth, capacity| {
            depth as u64 >= floor || alarms::is_deep(depth, capacity, config)
        });
        let pools = if queues.is_empty() { Vec::new() } else { means.pools.status() };
        let mailboxes = queues.into_iter().map(|queue| alarms::Mailbox {
            id: queue.id,
            actor: queue.label.to_string(),
            depth: queue.depth,
            capacity: queue.capacity,
            handled: queue.handled,
            receivers: pools
                .iter()
                .find(|it| it.name == queue.label.as_str())
                .map_or(1, |it| it.workers),
            types: queue.types,
        });
        let stalls = status.schedulers.iter().map(|it| it.stalled).collect();
        let snapshot = alarms::Snapshot { mailboxes: mailboxes.collect(), stalls };
        self.alarms.step(&snapshot, turn, true, no_change).await;
        snapshot.mailboxes
    }

    async fn govern_memory(
        &mut self,
        means: &Means,
        status: &actor::Status,
        mailboxes: &[alarms::Mailbox],
        (governor, now): (&mut Governor, Instant),
    ) {
        let Means { actors, cache, entities, .. } = means;
        let config = &governor.config;
        let sizes = actors.reported_sizes();
        let cache_bytes = cache.status().bytes as u64;
        let of_actors = status.actors as u64 * ACTOR_BYTES
            + sizes.iter().map(|it| it.bytes as u64).sum::<u64>();
        // Where the system does not tell, what is known must do.
        let used = match actors.env().memory_bytes() {
            0 => of_actors + cache_bytes + cache.near_status().bytes as u64,
            resident => resident,
        };
        let limits = [
            actors.env().spare_memory_bytes().map(|spare| used + spare),
            Some(config.memory_limit),
        ];
        let available = limits.into_iter().flatten().filter(|&limit| limit > 0).min();
        let is_short =
            available.is_some_and(|available| used as f64 > available as f64 * config.memory);
        let compression = match is_short || cache_bytes >= LARGE || self.memory.1.compressible > 0 {
            true => cache.compression_status(),
            false => Default::default(),
        };
        let ratio = compression.sampled_ratio.filter(|_| !compression.is_enabled).unwrap_or(1.0);
        let compressible = (compression.uncompressed_bytes as f64 * (1.0 - 1.0 / ratio)) as u64;
        self.memory.1 = memory::Snapshot {
            used,
            available,
            actors: status.actors,
            idle_actors: if is_short { entities.shed(false) } else { 0 },
            bytes_an_actor: of_actors / status.actors.max(1) as u64,
            cache_bytes,
            cache_limit: cache.memory_limit(),
            compressible,
            compressed: compression.saved_bytes as u64,
        };
        let act = async |change: &memory::Change| {
            match *change {
                memory::Change::Passivate => _ = entities.shed(true),
                memory::Change::Compress(is_on) => cache.set_compression(is_on),
                memory::Change::LimitCache(limit) => cache.set_memory_limit(limit).map_err(text)?,
            }
            Ok(())
        };
        self.memory.0.step(&self.memory.1, (governor, now), true, act).await;

        let states = sizes.iter().filter(|it| it.buffer.is_none()).take(LISTED_MAX);
        let buffers = sizes
            .iter()
            .filter_map(|it| Some((Gauge::Buffer(it.actor.to_string(), it.buffer?), it.bytes)));
        let labels = means.pools.status().len()
            + means.resources.status().len()
            + means.pipelines.status().len();
        let counts = [(Gauge::Names, actors.name_count()), (Gauge::Labels, labels)];
        let mailboxes = mailboxes.iter().map(|it| (Gauge::Mailbox(it.actor.clone()), it.depth));
        let snapshot = advice::Snapshot {
            compressible,
            states: states.map(|it| (it.actor.to_string(), it.bytes as u64)).collect(),
            gauges: buffers
                .chain(counts)
                .chain(mailboxes)
                .map(|(gauge, size)| (gauge, size as u64))
                .collect(),
            newest_name: actors.newest_name(),
        };
        self.advice.step(&snapshot, (governor, now), true, no_change).await;
    }

    async fn govern_cache(
        &mut self,
        Means { cache, actors, .. }: &Means,
        (governor, now): (&mut Governor, Instant),
    ) {
        let near = cache.near_status();
        let (rule, memory) = &self.memory;
        let room = |available: u64| {
            (available as f64 * (governor.config.memory - rule.rule.share(memory))) as u64
        };
        let snapshot = near_cache::Snapshot {
            capacity: near.capacity,
            bytes: near.bytes as u64,
            reads: near.hits + near.misses,
            misses: near.misses,
            avoidable: near.misses_of_evicted,
            room: memory.available.map(room),
        };
        let resize = async |bytes: &u64| cache.set_near_capacity(*bytes).map_err(text);
        self.near_cache.step(&snapshot, (governor, now), true, resize).await;

        let used = cache.shard_loads().into_iter().filter(|load| load.operations > 0);
        let tables = used.map(|load| {
            let snapshot = tables::Snapshot {
                shard: load.shard,
                parts: load.parts,
                operations_by_stripe: load.operations_by_stripe,
                busy: load.busy,
                schedulers: actors.schedulers(),
            };
            (load.shard.to_string(), snapshot)
        });
        self.tables
            .step(tables, (governor, now), |it, parts| {
                cache.set_parts(it.shard, *parts).map_err(text)
            })
            .await;
    }
}
