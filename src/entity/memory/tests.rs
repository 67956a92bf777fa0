//! The ceiling against a modelled process, whose allocator may keep all that was ever freed.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::{MemoryLimits, ceiling::Ceiling};
use crate::actor::tests::{millis, secs};

const KIB: u64 = 1024;
const MIB: u64 = 1024 * KIB;
const LIMIT: u64 = 150 * MIB;

struct Process {
    ceiling: Ceiling,
    now: Instant,
    /// The oldest first, each with its size and the time from which it may be shed.
    actors: VecDeque<(u64, Instant)>,
    actor_bytes: u64,
    other_bytes: u64,
    gives_back: bool,
    resident: u64,
    peak: u64,
    shed: usize,
    refused: usize,
}

impl Process {
    fn new(gives_back: bool) -> Self {
        let mut ceiling = Ceiling::default();
        ceiling.limits = MemoryLimits { available: LIMIT, system: None, share: 0.85 };
        Self {
            ceiling,
            now: Instant::now(),
            actors: VecDeque::new(),
            actor_bytes: 0,
            other_bytes: 30 * MIB,
            gives_back,
            resident: 0,
            peak: 0,
            shed: 0,
            refused: 0,
        }
    }

    fn measure(&mut self) {
        self.resident = self.resident.max(self.actor_bytes + self.other_bytes);
        self.peak = self.peak.max(self.resident);
        self.ceiling.observe(self.resident, self.actors.len(), self.now);
    }

    /// Every 100 ms, `calls` ask for activations of `size`, which may be shed after `busy` seconds.
    fn run(&mut self, seconds: u64, calls: usize, size: u64, busy: u64) {
        for tick in 0..seconds * 10 {
            self.now += millis(100);
            for _ in 0..calls {
                self.measure();
                if self.ceiling.admits(self.actors.len(), self.actors.len()) {
                    self.actors.push_back((size, self.now + secs(busy)));
                    self.actor_bytes += size;
                } else {
                    self.refused += 1;
                }
                self.shed_excess();
            }
            if self.gives_back && tick % 5 == 0 {
                self.resident = 0;
            }
            self.measure();
            self.shed_excess();
        }
    }

    fn shed_excess(&mut self) {
        let excess = self.ceiling.excess(self.actors.len());
        let mut shed = 0;
        while shed < excess
            && let Some((size, _)) = self.actors.pop_front_if(|(_, from)| *from < self.now)
        {
            self.actor_bytes -= size;
            shed += 1;
        }
        self.shed += shed;
        self.ceiling.note_shed(shed, excess);
    }
}

#[test]
fn activations_of_any_size_replace_the_idlest_within_the_limit() {
    for gives_back in [false, true] {
        for (calls, size) in [(500, 1500), (100, 30 * KIB), (5, MIB), (1, 4 * MIB)] {
            let mut process = Process::new(gives_back);
            process.run(120, calls, size, 0);
            let Process { peak, refused, actor_bytes, .. } = process;
            assert!(
                peak <= LIMIT && refused == 0 && actor_bytes > 40 * MIB,
                "{gives_back} {size}: {peak} {refused} {actor_bytes}"
            );
        }
    }
}

#[test]
fn when_none_is_idle_new_ones_are_refused_and_the_process_does_not_creep_up() {
    for gives_back in [false, true] {
        for (calls, size) in
            [(500, 1500), (20, 100 * KIB), (20, MIB), (20, 8 * MIB), (20, 11 * MIB)]
        {
            for busy in [30, 10_000] {
                let mut process = Process::new(gives_back);
                process.run(300, calls, size, busy);
                let Process { peak, refused, .. } = process;
                // Only its start shows what an activation takes.
                let limit = if size > LIMIT / 32 { LIMIT + 2 * size } else { LIMIT };
                assert!(
                    peak <= limit && refused > 0,
                    "{gives_back} {size} {busy}: {peak} {refused}"
                );
            }
        }
    }
}

#[test]
fn the_limit_holds_when_far_larger_activations_follow_small_ones_and_small_ones_get_it_back() {
    let mut process = Process::new(true);
    process.run(30, 500, 1500, 0);
    process.run(60, 20, MIB, 0);
    assert!(process.peak <= LIMIT && process.actors.len() < 120, "{}", process.peak);
    process.run(30, 500, 1500, 0);
    assert!(process.peak <= LIMIT && process.actors.len() > 50_000, "{}", process.actors.len());
}

#[test]
fn a_process_that_is_too_large_for_other_reasons_keeps_its_few_activations_and_starts_more() {
    for (before, after) in [(30, 200), (30, 140), (200, 200), (200, 400)] {
        let mut process = Process::new(true);
        process.other_bytes = before * MIB;
        process.run(10, 10, 1500, 0);
        process.other_bytes = after * MIB;
        process.run(60, 0, 0, 0);
        assert!(process.shed <= 125, "{before} {after}: {}", process.shed);
        process.run(10, 10, 1500, 0);
        assert!(process.refused == 0 && process.shed <= 125, "{before} {after}");

        // What they may add is bounded.
        process.run(300, 100, 1500, 10_000);
        assert!(process.peak <= after * MIB + LIMIT / 16, "{before} {after}: {}", process.peak);
    }
}

#[test]
fn a_slow_leak_past_the_limit_does_not_end_in_refusing_for_ever() {
    let mut process = Process::new(true);
    for _ in 0..170 {
        process.other_bytes += MIB;
        process.run(1, 1, 1500, 30);
    }
    process.run(40, 1, 1500, 30);
    let refused = process.refused;
    process.run(60, 1, 1500, 30);
    assert_eq!(process.refused, refused);
}

#[test]
fn activations_that_grow_only_after_their_start_win_no_reserve_after_reserve() {
    for burst in [10, 100] {
        let mut process = Process::new(true);
        for _ in 0..300 {
            let before = process.actors.len();
            process.run(1, burst / 10, 1500, 10_000);
            for (size, _) in process.actors.range_mut(before..) {
                *size += MIB;
                process.actor_bytes += MIB;
            }
        }
        // Those that had started before any of this showed, and those that one doubt lets in.
        let unseen = (burst as u64 + 64) * MIB;
        assert!(process.peak <= LIMIT + 2 * unseen, "{burst}: {}", process.peak / MIB);
        let actors = process.actors.len();
        process.run(60, 10, 1500, 10_000);
        assert_eq!(process.actors.len(), actors);
    }
}

#[test]
fn large_idle_activations_make_room_for_other_growth_without_any_call() {
    let mut process = Process::new(true);
    process.run(9, 1, MIB, 0);
    process.other_bytes += 50 * MIB;
    process.run(20, 0, 0, 0);
    assert!(process.resident <= LIMIT && process.actors.len() >= 30, "{}", process.resident);
}

#[test]
fn no_reserve_reaches_the_size_at_which_the_system_ends_the_process() {
    let mut process = Process::new(true);
    process.ceiling.limits.system = Some(LIMIT);
    process.other_bytes = LIMIT - MIB;
    process.run(120, 100, 1500, 10_000);
    assert!(process.peak < LIMIT && process.actors.len() > 100, "{}", process.peak);
}
