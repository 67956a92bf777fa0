//! What a cluster costs when it does nothing, and what the architect costs when it does a lot.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{
    rig::{ClusterSpec, Process, Rig},
    shared::{Figure, Options, number},
};

/// Of all nodes together, in percent of a core.
pub fn cpu_at_rest(rig: &Rig, span: Duration) -> f64 {
    let cpu = || rig.callers.iter().map(Process::cpu_seconds).sum::<f64>();
    let before = cpu();
    let began = Instant::now();
    sleep(span);
    (cpu() - before) / began.elapsed().as_secs_f64() * 100.0
}

pub fn idle(options: &Options) -> Vec<Figure> {
    let mut rig = ClusterSpec::nodes(3).start();
    // What the founding has set off may still be ending.
    sleep(Duration::from_secs(options.pick(3, 0)));
    let cpu = cpu_at_rest(&rig, Duration::from_secs(options.pick(12, 1)));
    let memory = rig.callers.iter().map(Process::resident_bytes).fold(0.0, f64::max);
    rig.ask_all("settle 3");
    vec![
        Figure::new("CPU of all three nodes", cpu, "% of a core").at_most(5.0),
        Figure::new("memory of the largest node", memory / 1e6, "MB").at_most(60.0),
    ]
}

/// A ring in a node, and the same in bare `Actors`, which have no architect. (`architect.mode` stops
/// its actions, but not its sampling.) The two take many short turns, to even out the noise, and
/// their times are added up, since a median would hide a cost that comes once a second.
pub fn sampling(options: &Options) -> Vec<Figure> {
    let (hops, turns) = options.pick((1_000_000, 12), (10_000, 1));
    let at_size = |&count: &u64| {
        let mut rigs = [ClusterSpec::nodes(1).start(), Rig::bare_actors()];
        let mut nanos = [0.0; 2];
        let order = format!("ring {hops} {count}");
        for rig in &mut rigs {
            rig.ask(&order);
        }
        for side in (0..turns).flat_map(|turn: usize| [turn % 2, 1 - turn % 2]) {
            nanos[side] += rigs[side].ask(&order)[0];
        }
        let lost = (1.0 - nanos[1] / nanos[0]) * 100.0;
        let actors = number(count as f64);
        let cpu = cpu_at_rest(&rigs[0], Duration::from_millis(options.pick(3000, 100)));
        [
            Figure::new(format!("throughput lost, {actors} actors"), lost, "%").at_most(2.0),
            Figure::new(format!("the node's CPU at rest, {actors} actors"), cpu, "% of a core"),
        ]
    };
    options.pick(&[1000, 1_000_000][..], &[100]).iter().flat_map(at_size).collect()
}
