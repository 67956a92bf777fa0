//! The rules about one node, at their default thresholds.

use super::*;
use crate::{
    architect::local::{
        alarms::{AlarmsRule, AlarmsSample, MailboxSample},
        cache_shards::{CacheShardRule, CacheShardSample},
        memory::{MemoryChange, MemoryRule, MemorySample},
        memory_advice::{AdviceSample, Gauge, MemoryAdviceRule},
        near_cache::{NearCacheRule, NearCacheSample},
        schedulers::{ActorLoad, SchedulersRule, SchedulersSample},
        supervisors::{SupervisorRule, SupervisorSample},
    },
    ids::ShardId,
};

const MIB: u64 = 1024 * 1024;

fn loaded(utilisations: &[f64], max: usize) -> SchedulersSample {
    SchedulersSample {
        utilisations: utilisations.into(),
        latest: utilisations.iter().sum::<f64>() / utilisations.len() as f64,
        messages_per_second: 1000.0,
        at_start: 2,
        max,
        ..Default::default()
    }
}

#[tokio::test]
async fn schedulers_are_added_after_five_minutes_above_85_percent_within_the_budget() {
    assert!(Bench::<SchedulersRule>::new().hold(400, &loaded(&[0.84; 2], 8)).is_none());
    let mut bench = Bench::<SchedulersRule>::new();
    assert!(
        bench.hold(150, &loaded(&[0.9; 2], 8)).or(bench.hold(3, &loaded(&[0.5; 2], 8))).is_none()
    );
    assert_eq!(bench.acts_after(147, &loaded(&[0.9; 2], 8)).count, 3);
    bench.hold(6, &loaded(&[0.6; 3], 8));
    bench.said(Outcome::Verified, "utilisation went to 0.6");

    let mut bench = Bench::<SchedulersRule>::new();
    assert!(bench.hold(400, &loaded(&[0.9; 2], 2)).is_none());
    bench.said(Outcome::Rejected, "threads would be 3, and may be at most 2");
}

#[tokio::test]
async fn schedulers_that_get_no_more_done_are_removed_again() {
    let mut bench = Bench::<SchedulersRule>::new();
    assert_eq!(bench.acts_after(300, &loaded(&[1.0; 2], 4)).count, 4);
    assert_eq!(bench.acts_after(4, &loaded(&[1.0; 4], 4)).count, 2);
    bench.said(Outcome::Reverted, "no more messages were handled");
}

#[tokio::test]
async fn run_queues_add_schedulers_when_they_are_long_and_growing() {
    let acts = |queue: fn(usize) -> usize| {
        let mut bench = Bench::<SchedulersRule>::new();
        let sample = |second| SchedulersSample { run_queue: queue(second), ..loaded(&[1.0; 2], 4) };
        (0..20).position(|second| !bench.step(secs(1), &sample(second)).is_empty())
    };
    assert_eq!(
        [acts(|second| 128 + second), acts(|_| 500), acts(|second| second * 5)],
        [Some(5), None, None]
    );
}

#[tokio::test]
async fn actors_are_rebalanced_from_a_variation_of_0_15_and_moved_back_if_that_does_not_help() {
    let movable = vec![
        ActorLoad { actor: 7, scheduler: 0, share: 0.4 },
        ActorLoad { actor: 8, scheduler: 0, share: 0.08 },
    ];
    let with = |utilisations: &[f64]| SchedulersSample {
        movable: movable.clone(),
        ..loaded(utilisations, 2)
    };
    assert!(Bench::<SchedulersRule>::new().hold(60, &with(&[0.57, 0.43])).is_none());
    for (after, outcome) in [([0.5, 0.5], Outcome::Verified), ([0.29, 0.21], Outcome::Reverted)] {
        let mut bench = Bench::<SchedulersRule>::new();
        assert_eq!(bench.acts_after(5, &with(&[0.58, 0.42])).moves, [(8, 0, 1)]);
        let undone = bench.hold(5, &with(&after)).map(|it| it.moves);
        assert_eq!(
            (bench.last().outcome, undone),
            (outcome, (outcome == Outcome::Reverted).then(|| vec![(8, 1, 0)]))
        );
    }
}

#[tokio::test]
async fn balanced_and_idle_schedulers_are_removed_and_come_back_at_once_when_needed() {
    for busy in [[0.21, 0.21], [0.35, 0.01]] {
        assert!(Bench::<SchedulersRule>::new().hold(400, &loaded(&busy, 2)).is_none());
    }
    let mut bench = Bench::<SchedulersRule>::new();
    assert_eq!(bench.acts_after(300, &loaded(&[0.19, 0.17], 2)).count, 1);
    assert!(bench.hold(400, &loaded(&[0.01], 2)).is_none());
    bench.said(Outcome::Verified, "schedulers went to 1");
    assert_eq!(bench.acts_after(1, &loaded(&[0.7], 2)).count, 2);
}

#[tokio::test]
async fn schedulers_that_return_and_take_no_load_are_not_verified_but_stay() {
    for (after, outcome) in [([0.35, 0.35], Outcome::Verified), ([0.7, 0.0], Outcome::Reverted)] {
        let mut bench = Bench::<SchedulersRule>::new();
        assert_eq!(bench.acts_after(1, &loaded(&[0.7], 2)).count, 2);
        assert_eq!(bench.hold(5, &loaded(&after, 2)), None);
        assert_eq!(bench.outcomes(), [(Action::AddSchedulers, outcome)]);
    }
}

#[tokio::test]
async fn short_memory_passivates_compresses_evicts_and_then_asks_for_capacity() {
    let mut now = MemorySample {
        used: 790 * MIB,
        available: Some(1000 * MIB),
        actors: 30_000,
        idle_actors: 20_000,
        bytes_per_actor: 2048,
        cache_bytes: 100 * MIB,
        cache_limit: 256 * MIB,
        compressible: 30 * MIB,
        compressed: 0,
    };
    let mut bench = Bench::<MemoryRule>::new();
    assert!(bench.hold(60, &now).is_none());
    now.used = 990 * MIB;
    assert_eq!(bench.acts_after(5, &now), MemoryChange::Passivate);
    now.actors = 10_000;
    now.idle_actors = 0;
    assert_eq!(bench.acts_after(0, &now), MemoryChange::Compress(true));
    now.cache_bytes = 70 * MIB;
    now.compressible = 0;
    now.compressed = 30 * MIB;
    assert_eq!(bench.acts_after(0, &now), MemoryChange::LimitCache(32 * MIB));
    now.cache_bytes = 32 * MIB;
    now.cache_limit = 32 * MIB;
    assert!(!bench.runner.rule.needs_capacity(&Config::default()));
    assert!(bench.hold(30, &now).is_none() && bench.runner.rule.needs_capacity(&Config::default()));

    now.used = 300 * MIB;
    assert_eq!(bench.acts_after(30, &now), MemoryChange::LimitCache(256 * MIB));
    assert!(bench.outcomes()[..3].iter().all(|it| it.1 == Outcome::Verified));
    let observed = bench.log.all().remove(0).observed;
    assert_eq!(observed["resident_mib"], 990.0);
    assert!(observed.keys().all(|it| it == "resident_mib" || it.starts_with("estimated_")));
}

/// Memory was short, and the cache's limit has just been lowered from 512 to 400 MiB.
fn evicting() -> (Bench<MemoryRule>, MemorySample) {
    let now = MemorySample {
        used: 850 * MIB,
        available: Some(1000 * MIB),
        cache_bytes: 500 * MIB,
        cache_limit: 512 * MIB,
        ..Default::default()
    };
    let mut bench = Bench::<MemoryRule>::new();
    assert_eq!(bench.acts_after(5, &now), MemoryChange::LimitCache(400 * MIB));
    (bench, MemorySample { cache_bytes: 400 * MIB, cache_limit: 400 * MIB, ..now })
}

#[tokio::test]
async fn memory_that_the_allocator_keeps_does_not_empty_the_cache() {
    let (mut bench, mut now) = evicting();
    assert_eq!(bench.hold(100, &now), None);
    now.used = 900 * MIB;
    assert!(bench.hold(10, &now).is_some());
}

#[tokio::test]
async fn a_restored_cache_is_limited_again_if_memory_gets_short() {
    for (used, outcome) in [(700, Outcome::Verified), (810, Outcome::Reverted)] {
        let (mut bench, mut now) = evicting();
        assert_eq!(bench.hold(1, &now), None);
        now.used = 500 * MIB;
        assert_eq!(bench.acts_after(30, &now), MemoryChange::LimitCache(512 * MIB));
        now.cache_limit = 512 * MIB;
        assert_eq!((bench.hold(10, &now), bench.last().outcome), (None, Outcome::Pending));
        now.used = used * MIB;
        let undo = (outcome == Outcome::Reverted).then_some(MemoryChange::LimitCache(400 * MIB));
        assert_eq!((bench.hold(10, &now), bench.last().outcome), (undo, outcome));
    }
}

#[tokio::test]
async fn after_an_eviction_was_undone_the_applications_own_limit_stands() {
    let (mut bench, mut now) = evicting();
    now.cache_bytes = 500 * MIB;
    assert_eq!(bench.hold(20, &now), Some(MemoryChange::LimitCache(512 * MIB)));
    now.used = 100 * MIB;
    now.cache_bytes = 0;
    now.cache_limit = 64 * MIB;
    assert_eq!(bench.hold(100, &now), None);
}

#[tokio::test]
async fn a_deep_mailbox_is_named_with_its_types_and_its_handler_time() {
    let named = |depth, capacity| {
        let mut bench = Bench::<AlarmsRule>::new();
        for second in 0..10 {
            let actor = "mailer".into();
            let types = [("Send", 30), ("Ping", 10)].into();
            let mailbox = MailboxSample {
                id: 1,
                actor,
                depth,
                capacity,
                handled: 1000 + second * 50,
                receivers: 1,
                types,
            };
            bench.step(secs(1), &AlarmsSample { mailboxes: vec![mailbox], stalls: vec![secs(9)] });
        }
        bench.log.all().iter().map(ToString::to_string).collect::<Vec<_>>()
    };
    assert!(
        named(10_000, 100_000).is_empty() && named(79, 100).is_empty() && named(80, 100).len() == 1
    );
    let text = r#"look at actor "mailer": 10001 messages wait for it (75 % Send, 25 % Ping), and it takes 20.2 ms for each"#;
    assert_eq!(named(10_001, 100_000), [text]);
}

#[tokio::test]
async fn what_is_large_or_keeps_growing_gets_advice_and_what_levels_off_or_is_emptied_does_not() {
    let mut bench = Bench::<MemoryAdviceRule>::new();
    for step in 1..=70 {
        let buffer = |name| Gauge::Buffer("log".into(), name);
        let gauges = [
            (buffer("leak"), step * MIB),
            (buffer("flushed"), step % 20 * MIB),
            (buffer("full"), step.min(20) * MIB),
            (buffer("tiny"), step),
            (Gauge::Mailbox("slow".into()), 100 + step * 3),
            (Gauge::Names, step * 100),
            (Gauge::Labels, step * 2),
        ];
        let states = vec![("big".into(), 50 * MIB), ("small".into(), MIB)];
        let sample = AdviceSample {
            compressible: 9 * MIB,
            states,
            gauges: gauges.into(),
            newest_name: None,
        };
        bench.step(secs(5), &sample);
    }
    let targets: Vec<_> = bench.log.all().into_iter().map(|it| it.target).collect();
    assert_eq!(targets, ["cache", "big", "log leak", "slow mailbox", "names", "metric labels"]);
}

#[tokio::test]
async fn a_hot_table_is_split_unless_one_stripe_has_all_its_load_and_merged_when_it_cools() {
    let run = |bench: &mut Bench<CacheShardRule>,
               now: &mut CacheShardSample,
               stripes: &[usize],
               busy: u64,
               seconds| {
        for _ in 0..seconds {
            stripes.iter().for_each(|&stripe| now.operations_by_stripe[stripe] += busy);
            now.busy += millis(busy);
            now.parts = bench.step(secs(1), now).pop().unwrap_or(now.parts);
        }
        now.parts
    };
    let mut now = CacheShardSample {
        shard: ShardId(3),
        parts: 1,
        operations_by_stripe: vec![0; 16],
        busy: secs(0),
        schedulers: 4,
    };
    let mut bench = Bench::new();
    assert_eq!(run(&mut bench, &mut now, &[5], 900, 20), 1);
    assert_eq!(run(&mut bench, &mut now, &[0, 2], 900, 20), 3);
    assert_eq!(run(&mut bench, &mut now, &[0, 2], 100, 30), 1);
    let split = Action::SplitTable;
    let merge = Action::MergeTable;
    assert_eq!(
        bench.outcomes(),
        [(split, Outcome::Rejected), (split, Outcome::Verified), (merge, Outcome::Verified)]
    );
}

#[tokio::test]
async fn a_near_cache_keeps_more_room_only_if_that_spares_misses() {
    for (misses_after, outcome) in [(100, Outcome::Verified), (290, Outcome::Reverted)] {
        let mut bench = Bench::<NearCacheRule>::new();
        let mut now = NearCacheSample { capacity: MIB, ..Default::default() };
        for _ in 0..45 {
            let (misses, avoidable) =
                if now.capacity == MIB { (300, 200) } else { (misses_after, 0) };
            now.reads += 1000;
            now.misses += misses;
            now.avoidable += avoidable;
            now.bytes = now.capacity;
            now.capacity = bench.step(secs(1), &now).pop().unwrap_or(now.capacity);
        }
        assert_eq!(bench.outcomes(), [(Action::GrowNearCache, outcome)]);
        assert_eq!(bench.hold(320, &now), (outcome == Outcome::Verified).then_some(MIB));
        now.capacity = MIB;
        assert_eq!(bench.hold(10, &now), None);
        now.capacity = 8 * MIB;
        assert_eq!(bench.hold(400, &now), None, "the application's own capacity stands");
    }
}

#[tokio::test]
async fn a_supervisor_keeps_more_partitions_only_if_fewer_bystanders_are_stopped() {
    for (is_one_key, outcome) in [(false, Outcome::Verified), (true, Outcome::Reverted)] {
        let mut now = SupervisorSample {
            min: 4,
            max: 16,
            partitions: 4,
            children: 64,
            fullest: 16,
            ..Default::default()
        };
        let mut bench = Bench::<SupervisorRule>::new();
        for _ in 0..8 {
            now.escalations += 1;
            now.bystanders += if is_one_key { 15 } else { 64 / now.partitions as u64 - 1 };
            now.partitions = bench.step(secs(1), &now).pop().unwrap_or(now.partitions);
        }
        assert_eq!(
            (bench.outcomes()[0], now.partitions),
            ((Action::SplitSupervisor, outcome), if is_one_key { 4 } else { 16 })
        );
        assert_eq!(bench.hold(400, &now).filter(|_| !is_one_key), (!is_one_key).then_some(8));
    }
}

#[tokio::test]
async fn a_merge_after_which_healthy_children_are_stopped_is_undone() {
    for (failures, outcome) in [(0, Outcome::Verified), (1, Outcome::Reverted)] {
        let mut now = SupervisorSample { min: 4, max: 16, partitions: 16, ..Default::default() };
        let mut bench = Bench::<SupervisorRule>::new();
        now.partitions = bench.acts_after(300, &now);
        assert_eq!(now.partitions, 8);
        let undo = (0..60).find_map(|_| {
            now.escalations += failures;
            now.bystanders += failures * 7;
            bench.hold(1, &now)
        });
        assert_eq!(bench.outcomes(), [(Action::MergeSupervisor, outcome)]);
        assert_eq!(undo, (outcome == Outcome::Reverted).then_some(16));
    }
}
