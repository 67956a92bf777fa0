//! Samples one node for its rules, applies their changes, and sums up its load for the other nodes.

use std::cmp::Reverse;

use super::{
    alarms::{self, AlarmsRule, AlarmsSample, MailboxSample},
    cache_shards::{CacheShardRule, CacheShardSample},
    load_window::{BusyActor, LoadWindow},
    memory::{MemoryChange, MemoryRule, MemorySample},
    memory_advice::{AdviceSample, Gauge, LARGE_BYTES, MemoryAdviceRule},
    memory_guard::memory_limits,
    near_cache::{NearCacheRule, NearCacheSample},
    schedulers::{ActorLoad, SchedulersChange, SchedulersRule, SchedulersSample},
    supervisors::{SupervisorRule, SupervisorSample},
};
use crate::{
    architect::{
        Config,
        gate::DecisionGate,
        node_load::{LISTED_MAX, NodeLoad},
        rule::{RuleRunner, RuleRunners},
        sizing::{ServerKind, SizingRule},
    },
    collections::sort_by_key,
    entity::ACTOR_BYTES,
    ids::ShardId,
    status::{NodeReport, ObservedLayers},
};

/// Asking the system for its spare memory is slow, so unless memory is short the rules about it run
/// only in one step of this many.
const MEMORY_STEPS: u32 = 5;

/// Keys are users' text, and gossip must stay small.
const KEY_CHARS_MAX: usize = 100;

/// A shorter stall is a long message.
const WEDGED_SECONDS_MIN: u32 = 2;

#[derive(Default)]
pub(crate) struct LocalController {
    window: LoadWindow,
    steps: u32,
    /// For each of [`ServerKind::ALL`].
    sizing: [RuleRunners<SizingRule>; 3],
    schedulers: RuleRunner<SchedulersRule>,
    alarms: RuleRunner<AlarmsRule>,
    memory: RuleRunner<MemoryRule>,
    last_memory: MemorySample,
    memory_advice: RuleRunner<MemoryAdviceRule>,
    near_cache: RuleRunner<NearCacheRule>,
    cache_shards: RuleRunners<CacheShardRule>,
    supervisors: RuleRunners<SupervisorRule>,
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

impl LocalController {
    pub(crate) fn step_sizing(&mut self, node: &ObservedLayers, gate: &mut DecisionGate) {
        let usages = node.actors.take_usage();
        for (kind, rules) in ServerKind::ALL.into_iter().zip(&mut self.sizing) {
            let samples = kind.samples(node, &usages).into_iter();
            let samples = samples.filter(|it| it.min < it.max || kind == ServerKind::Resources);
            let samples = samples.map(|it| (it.name.clone(), it));
            rules.step(samples, gate, |it, change| kind.resize(node, &it.name, change.size));
        }
        // Actors leave a scheduler that was removed when they next have work.
        let schedulers = node.actors.schedulers();
        for usage in usages.iter().filter(|usage| usage.scheduler >= schedulers) {
            if let Some(mover) = &usage.mover {
                mover.move_to(usage.id as usize % schedulers);
            }
        }
        self.window.add_usages(usages);
    }

    /// Runs all the other rules.
    pub(crate) fn step(&mut self, node: &ObservedLayers, gate: &mut DecisionGate) -> NodeLoad {
        let report = node.report();
        let reads = node.shards.directory().take_reads().collect();
        self.window.end_second(&report.actors, node.actors.latencies(), reads, gate.now);
        let busiest = self.window.busiest_actors();
        self.step_schedulers(node, &report, &busiest, gate);
        let mailboxes = self.step_alarms(node, &report, gate);
        if self.steps.is_multiple_of(MEMORY_STEPS) || self.memory_share() > gate.config.memory {
            self.step_memory(node, &report, &mailboxes, gate);
        }
        self.steps = self.steps.wrapping_add(1);
        self.step_cache(node, gate);
        self.step_supervisors(node, gate);
        self.load(node, &report, &busiest, &gate.config)
    }

    fn memory_share(&self) -> f64 {
        self.memory.rule.share(&self.last_memory)
    }

    fn step_schedulers(
        &mut self,
        node: &ObservedLayers,
        report: &NodeReport,
        busiest: &[BusyActor],
        gate: &mut DecisionGate,
    ) {
        let online = node.actors.schedulers();
        let movable = busiest.iter().filter(|it| it.usage.mover.is_some());
        let movable = movable.map(|BusyActor { usage, share }| ActorLoad {
            actor: usage.id,
            scheduler: usage.scheduler,
            share: *share,
        });
        let sample = SchedulersSample {
            utilisations: (0..online).map(|index| self.window.utilisation(index)).collect(),
            latest: self.window.latest_utilisation(online),
            run_queue: report.run_queue(),
            messages_per_second: self.window.messages_per_second(),
            movable: movable.collect(),
            at_start: node.actors.config().schedulers,
            max: node.actors.config().schedulers_max,
        };
        self.schedulers.step_locally(&sample, gate, &|change: &SchedulersChange| {
            if change.count != node.actors.schedulers() {
                node.actors.set_schedulers(change.count).map_err(text)?;
                // Setting the size that they have spreads workers over the schedulers anew.
                for kind in ServerKind::ALL {
                    for servers in kind.samples(node, &[]) {
                        _ = kind.resize(node, &servers.name, servers.size);
                    }
                }
            }
            for &(actor, _, to) in &change.moves {
                let found = busiest.iter().find(|it| it.usage.id == actor);
                if let Some(mover) = found.and_then(|it| it.usage.mover.as_ref()) {
                    mover.move_to(to);
                }
            }
            Ok(())
        });
    }

    /// Returns the mailboxes that are worth watching.
    fn step_alarms(
        &mut self,
        node: &ObservedLayers,
        report: &NodeReport,
        gate: &mut DecisionGate,
    ) -> Vec<MailboxSample> {
        let floor = Gauge::Mailbox(String::new()).floor();
        let queues = node.actors.queues(|depth, capacity| {
            depth as u64 >= floor || alarms::is_deep(depth, capacity, &gate.config)
        });
        let pools = if queues.is_empty() { Vec::new() } else { node.pools.status() };
        let workers = |name: &str| pools.iter().find(|it| it.name == name).map(|it| it.workers);
        let mailboxes = queues.into_iter().map(|queue| MailboxSample {
            id: queue.id,
            actor: queue.label.to_string(),
            depth: queue.depth,
            capacity: queue.capacity,
            handled: queue.handled,
            receivers: workers(queue.label.as_str()).unwrap_or(1),
            types: queue.types,
        });
        let stalls = report.actors.schedulers.iter().map(|it| it.stalled).collect();
        let sample = AlarmsSample { mailboxes: mailboxes.collect(), stalls };
        self.alarms.step_locally(&sample, gate, &|never| match *never {});
        sample.mailboxes
    }

    fn step_memory(
        &mut self,
        node: &ObservedLayers,
        report: &NodeReport,
        mailboxes: &[MailboxSample],
        gate: &mut DecisionGate,
    ) {
        let ObservedLayers { actors, cache, entities, .. } = node;
        let config = &gate.config;
        let sizes = actors.reported_sizes();
        let cache_bytes = report.cache.bytes as u64;
        let reported_bytes: u64 = sizes.iter().map(|it| it.bytes as u64).sum();
        let actor_bytes = report.actors.actors as u64 * ACTOR_BYTES + reported_bytes;
        // Where the system does not tell, what is known must do.
        let used = match report.memory_bytes {
            0 => actor_bytes + cache_bytes + cache.near_status().bytes as u64,
            resident => resident,
        };
        let available = memory_limits(&**actors.env(), config, used).map(|it| it.available);
        let is_short =
            available.is_some_and(|available| used as f64 > available as f64 * config.memory);
        let is_worth_sampling =
            is_short || cache_bytes >= LARGE_BYTES || self.last_memory.compressible > 0;
        let compression =
            if is_worth_sampling { cache.compression_status() } else { Default::default() };
        let ratio = compression.sampled_ratio.filter(|_| !compression.is_enabled).unwrap_or(1.0);
        let compressible = (compression.uncompressed_bytes as f64 * (1.0 - 1.0 / ratio)) as u64;
        self.last_memory = MemorySample {
            used,
            available,
            actors: report.actors.actors,
            idle_actors: if is_short { entities.shed(false) } else { 0 },
            bytes_per_actor: actor_bytes / report.actors.actors.max(1) as u64,
            cache_bytes,
            cache_limit: cache.memory_limit(),
            compressible,
            compressed: compression.saved_bytes as u64,
        };
        self.memory.step_locally(&self.last_memory, gate, &|change| {
            match *change {
                MemoryChange::Passivate => _ = entities.shed(true),
                MemoryChange::Compress(is_on) => cache.set_compression(is_on),
                MemoryChange::LimitCache(limit) => cache.set_memory_limit(limit).map_err(text)?,
            }
            Ok(())
        });

        let states = sizes.iter().filter(|it| it.buffer.is_none()).take(LISTED_MAX);
        let mut sample = AdviceSample {
            compressible,
            states: states.map(|it| (it.actor.to_string(), it.bytes as u64)).collect(),
            gauges: Default::default(),
            newest_name: actors.newest_name(),
        };
        let buffers = sizes
            .iter()
            .filter_map(|it| Some((Gauge::Buffer(it.actor.to_string(), it.buffer?), it.bytes)));
        let labels = node.pools.status().len()
            + node.resources.status().len()
            + node.pipelines.status().len();
        let counts = [(Gauge::Names, actors.name_count()), (Gauge::Labels, labels)];
        let mailboxes = mailboxes.iter().map(|it| (Gauge::Mailbox(it.actor.clone()), it.depth));
        for (gauge, size) in buffers.chain(counts).chain(mailboxes) {
            sample.gauges.insert(gauge, size as u64);
        }
        self.memory_advice.step_locally(&sample, gate, &|never| match *never {});
    }

    fn step_cache(&mut self, node: &ObservedLayers, gate: &mut DecisionGate) {
        let cache = &node.cache;
        let near = cache.near_status();
        let spare_share = gate.config.memory - self.memory_share();
        let sample = NearCacheSample {
            capacity: near.capacity,
            bytes: near.bytes as u64,
            reads: near.hits + near.misses,
            misses: near.misses,
            avoidable: near.misses_of_evicted,
            room: self.last_memory.available.map(|bytes| (bytes as f64 * spare_share) as u64),
        };
        let resize = |bytes: &u64| cache.set_near_capacity(*bytes).map_err(text);
        self.near_cache.step_locally(&sample, gate, &resize);

        let used = cache.shard_loads().into_iter().filter(|load| load.operations > 0);
        let samples = used.map(|load| {
            let sample = CacheShardSample {
                shard: load.shard,
                parts: load.parts,
                operations_by_stripe: load.operations_by_stripe,
                busy: load.busy,
                schedulers: node.actors.schedulers(),
            };
            (load.shard.to_string(), sample)
        });
        let split =
            |it: &CacheShardSample, parts: &usize| cache.set_parts(it.shard, *parts).map_err(text);
        self.cache_shards.step(samples, gate, split);
    }

    fn step_supervisors(&mut self, node: &ObservedLayers, gate: &mut DecisionGate) {
        let samples = node.actors.partitioned().into_iter().map(|it| {
            let sample = SupervisorSample {
                name: it.name.clone(),
                min: it.min,
                max: it.max,
                partitions: it.partitions.len(),
                children: it.total.children,
                fullest: it.partitions.iter().map(|one| one.children).max().unwrap_or(0),
                escalations: it.total.escalations,
                bystanders: it.total.bystanders,
            };
            (it.name, sample)
        });
        self.supervisors.step(samples, gate, |it, count| {
            node.actors.resize_partitioned(&it.name, *count).map_err(text)
        });
    }

    /// What is gossiped to the other architects.
    fn load(
        &self,
        node: &ObservedLayers,
        report: &NodeReport,
        busiest: &[BusyActor],
        config: &Config,
    ) -> NodeLoad {
        let hundredths = |share: f64| (share * 100.0).round() as u32;
        let is_led = |shard: &ShardId| node.shards.serving(*shard).is_some();
        let online = || report.online_schedulers();
        let is_waiting = report.actors.mailbox_depth > 0 || online().any(|it| it.run_queue > 0);
        let is_saturated = self.window.latest_utilisation(online().count()) >= config.saturation;
        let is_queueing = self.schedulers.rule.growing_queues(config).is_some();
        let wedged = report.wedged_for.as_secs() as u32;
        let p95 = self.window.p95().filter(|p95| *p95 > config.latency / 2);
        let actors_step = (config.actors / 100).max(1);

        let mut hot = Vec::new();
        let mut full = Vec::new();
        let mut loads = node.entities.loads();
        for (shard, actors) in node.cache.actor_counts() {
            loads.entry(shard).or_default().actors += actors;
        }
        for (&shard, load) in loads.iter().filter(|(shard, _)| is_led(shard)) {
            hot.push((shard, hundredths(self.window.work_of(shard))));
            if report.actors.actors > config.actors {
                full.push((shard, load.actors as u32));
            }
        }
        let is_keyed = |it: &&BusyActor| {
            it.usage.label.is_name() && it.usage.shard.as_ref().is_some_and(is_led)
        };
        let hot_key = busiest.iter().find(is_keyed).filter(|it| it.share >= config.idle);
        let hot_key = hot_key.map(|BusyActor { usage, share }| {
            (usage.label.as_str().chars().take(KEY_CHARS_MAX).collect(), hundredths(*share))
        });
        let reads = self.window.reads();
        let much_read = reads.iter().map(|(&shard, it)| (shard, it.all as u32));
        let much_read = much_read.filter(|&(_, all)| u64::from(all) * 8 >= config.hot_reads);
        let much_read = largest(much_read.collect()).into_iter();
        NodeLoad {
            schedulers: node.actors.config().schedulers_max as u32,
            work: hundredths(self.window.work()),
            is_pressed: (is_saturated && is_waiting) || is_queueing,
            has_full_pool: report.has_full_pool,
            p95_ms: p95.map_or(0, |it| it.as_millis() as u32),
            wedged_seconds: if wedged >= WEDGED_SECONDS_MIN { wedged } else { 0 },
            memory: hundredths(self.memory_share()),
            needs_memory: self.memory.rule.needs_capacity(config),
            actors: (report.actors.actors / actors_step * actors_step) as u32,
            hot: largest(hot),
            full: largest(full),
            hot_key,
            reads: much_read
                .map(|(shard, all)| (shard, reads[&shard].remote as u32, all))
                .collect(),
        }
    }
}

/// The shards with the largest amounts above zero, as many as are gossiped.
fn largest(mut shards: Vec<(ShardId, u32)>) -> Vec<(ShardId, u32)> {
    shards.retain(|&(_, amount)| amount > 0);
    sort_by_key(&mut shards, |&(_, amount)| Reverse(amount));
    shards.truncate(LISTED_MAX);
    shards
}
