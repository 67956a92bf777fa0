//! The architect beside fixed pools and a threshold policy, on the same arrivals and the same jobs.
//! Run with `--nocapture` for the figures.

use std::{collections::VecDeque, f64::consts::TAU};

use super::{
    queue::{Load, Queue, SECOND},
    *,
};

const SEEDS: std::ops::Range<u64> = 0..5;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Policy {
    Architect,
    /// The defaults of Kubernetes' horizontal autoscaler, on the workers' utilisation.
    Threshold,
    Fixed(usize),
}

/// Every 15 s it aims at 80 % use, unless that is within a tenth. It doubles or adds four at most,
/// and shrinks only to the highest aim of the last five minutes.
fn run_threshold(queue: &mut Queue, seconds: u64) {
    let mut aims = VecDeque::new();
    for _ in 0..seconds / 15 {
        let busy = queue.busy;
        let paid = queue.paid;
        let size = queue.size;
        (0..60).for_each(|_| _ = queue.tick());
        let ratio = (queue.busy - busy) as f64 / (queue.paid - paid) as f64 / 0.8;
        let aim =
            if (ratio - 1.0).abs() <= 0.1 { size } else { (size as f64 * ratio).ceil() as usize };
        aims.drain(..aims.len().saturating_sub(19));
        aims.push_back(aim);
        let highest = aims.iter().copied().max().unwrap_or(aim);
        queue.size = if aim > size { aim.min((size * 2).max(size + 4)) } else { highest.min(size) }
            .clamp(2, queue.max);
    }
}

fn run(policy: Policy, mut queue: Queue, goal: Duration, seconds: u64) -> Queue {
    match policy {
        Policy::Architect => {
            drop(queue.run(&mut Bench::with(|config| config.latency = goal), seconds))
        }
        Policy::Threshold => run_threshold(&mut queue, seconds),
        Policy::Fixed(size) => {
            queue.size = size;
            (0..seconds * 4).for_each(|_| _ = queue.tick());
        }
    }
    queue
}

/// Over the ideal, which is exactly the time that the jobs took.
fn cost(queue: &Queue) -> f64 {
    queue.paid as f64 / queue.busy as f64
}

fn range(values: &[f64]) -> (f64, f64) {
    values.iter().fold((f64::MAX, 0.0), |(least, most), &it| (least.min(it), it.max(most)))
}

#[tokio::test]
async fn a_tenfold_surge_is_back_under_its_latency_goal_within_five_seconds() {
    const BEGINS: usize = 62;
    let load = Load::Open(|time| if time < BEGINS as f64 { 100.0 } else { 1000.0 }, 1000.0);
    println!("100 and then 1,000 jobs of 20 ms a second; the goal is 200 ms");
    for policy in [Policy::Architect, Policy::Threshold, Policy::Fixed(4), Policy::Fixed(25)] {
        let runs = SEEDS.map(|seed| {
            let mut queue = Queue::new(seed, load, millis(20));
            queue.size = 4;
            let queue = run(policy, queue, millis(200), 300);
            let last_miss = (BEGINS..300).rfind(|&second| queue.p95(second..second + 1) > 200.0);
            (last_miss.map_or(0, |second| second + 1 - BEGINS) as f64, cost(&queue))
        });
        let (recoveries, costs): (Vec<_>, Vec<_>) = runs.unzip();
        let recovery = range(&recoveries);
        let cost = range(&costs);
        println!("{policy:?}: over the goal for {recovery:?} of 238 s; worker-seconds {cost:.2?}");
        match policy {
            Policy::Architect => assert!(recovery.1 <= 5.0, "{recovery:?}"),
            Policy::Fixed(25) => assert_eq!(recovery.1, 0.0),
            _ => assert!(recovery.0 > 60.0, "the comparison has changed: {recovery:?}"),
        }
    }
}

#[tokio::test]
async fn over_a_daily_wave_the_worker_seconds_are_within_1_3_times_the_ideal() {
    const DAY: u64 = 3600;
    let load = Load::Open(|time| 44.0 - 36.0 * (TAU * time / DAY as f64).cos(), 80.0);
    println!("8 to 80 jobs of 500 ms a second, over a day of one hour; the goal is 1.5 s");
    for policy in [Policy::Architect, Policy::Threshold, Policy::Fixed(45)] {
        let runs = SEEDS.map(|seed| {
            let mut queue = Queue::new(seed, load, millis(500));
            queue.size = 6;
            let queue = run(policy, queue, millis(1500), DAY);
            assert_eq!(queue.now, DAY * SECOND);
            (cost(&queue), queue.p95(0..DAY as usize))
        });
        let (costs, p95s): (Vec<_>, Vec<_>) = runs.unzip();
        let cost = range(&costs);
        let p95 = range(&p95s);
        println!("{policy:?}: worker-seconds {cost:.2?}; p95 {p95:.0?} ms");
        match policy {
            Policy::Architect => assert!(cost.1 <= 1.3 && p95.1 <= 1500.0, "{cost:?} {p95:?}"),
            _ => assert!(cost.0 > 1.3, "the comparison has changed: {cost:?}"),
        }
    }
}
