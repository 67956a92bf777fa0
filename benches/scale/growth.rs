//! How cost grows with the actors, the size of a message, the shards and the nodes.

use std::time::Duration;

use crate::{
    overhead::cpu_at_rest,
    rig::ClusterSpec,
    shared::{Figure, Options, median, number},
};

/// From one size to the next, a cost may grow this much more than the work does. It allows for
/// noise, and for work that no longer fits a cache; a cost that grows with the square shows as 10.
const SLACK: f64 = 2.0;

fn rounds(options: &Options, round: impl FnMut() -> f64) -> f64 {
    median(std::iter::repeat_with(round).take(options.pick(3, 1)))
}

/// The cost of one unit of work at each size, and its steepest rise from one size to the next.
fn series(what: &str, unit: &'static str, costs: &[(String, f64)]) -> Vec<Figure> {
    let rise = costs.windows(2).map(|pair| pair[1].1 / pair[0].1).fold(0.0, f64::max);
    let each = costs.iter().map(|(size, cost)| Figure::new(format!("{what}, {size}"), *cost, unit));
    each.chain([Figure::new(format!("{what}, its steepest rise"), rise, "times").at_most(SLACK)])
        .collect()
}

pub fn actors(options: &Options) -> Vec<Figure> {
    let sizes = options.pick(&[1000_u64, 10_000, 100_000, 1_000_000][..], &[100, 1000]);
    let hops = options.pick(1_000_000, 10_000);
    let mut spawns = Vec::new();
    let mut passes = Vec::new();
    let mut memory = Vec::new();
    for &count in sizes {
        let mut rig = ClusterSpec::nodes(1).start();
        let size = format!("{} actors", number(count as f64));
        spawns.push((size.clone(), rig.ask(&format!("spawn {count}"))[0] / 1e3));
        let megabytes = rig.callers[0].resident_bytes() / 1e6;
        let figure = Figure::new(format!("the node's memory, {size}"), megabytes, "MB");
        memory.push(if count == 1_000_000 { figure.at_most(1600.0) } else { figure });
        passes.push((size, rounds(options, || rig.ask(&format!("ring {hops} {count}"))[0])));
    }
    let (spawns, passes) =
        (series("a spawn", "µs", &spawns), series("a hop in a ring", "ns", &passes));
    [spawns, passes, memory].into_iter().flatten().collect()
}

/// 16 callers ask an actor in another process.
pub fn messages(options: &Options) -> Vec<Figure> {
    let sizes = options.pick(&[100_u64, 1000, 10_000, 100_000, 1 << 20][..], &[100, 1 << 20]);
    let (callers, millis) = options.pick((16, 700), (2, 100));
    let mut rig = ClusterSpec::nodes(2).start();
    let mut rates = Vec::new();
    let mut costs = Vec::new();
    for &bytes in sizes {
        let work = format!("closed bytes {bytes}");
        let size = format!("{} B", number(bytes as f64));
        let rate = rounds(options, || rig.load(1, &work, callers, millis).per_second);
        rates.push(Figure::new(format!("asks of {size}"), rate, "a second"));
        costs.push((size, 1e9 / rate / bytes as f64));
    }
    rates.into_iter().chain(series("a byte", "ns", &costs)).collect()
}

pub fn shards(options: &Options) -> Vec<Figure> {
    let counts = options.pick(&[16, 64, 256][..], &[4, 16]);
    clusters(
        options,
        counts
            .iter()
            .map(|&it| (format!("{it} shards"), it.into(), ClusterSpec::nodes(3).shards(it))),
    )
}

pub fn nodes(options: &Options) -> Vec<Figure> {
    let counts = options.pick(&[1_u16, 3, 5][..], &[1, 2]);
    let name = |count| if count == 1 { "1 node".into() } else { format!("{count} nodes") };
    clusters(options, counts.iter().map(|&it| (name(it), it.into(), ClusterSpec::nodes(it.into()))))
}

/// Each cluster has a name and a size. All its nodes share this machine, so more of them cannot
/// write faster; the question is whether the cost grows faster than the size.
fn clusters(
    options: &Options,
    plans: impl Iterator<Item = (String, f64, ClusterSpec)>,
) -> Vec<Figure> {
    let (keys, callers, millis) = options.pick((4096, 256, 1000), (128, 16, 100));
    let mut figures = Vec::new();
    let mut costs = Vec::new();
    for (name, size, plan) in plans {
        let mut rig = plan.start();
        let cpu = cpu_at_rest(&rig, Duration::from_millis(options.pick(3000, 100)));
        let rate = rounds(options, || rig.write("closed", keys, callers, millis).per_second);
        let alone = rig.write("closed", keys, 1, millis).p50_micros / 1e3;
        rig.check_writes(keys);
        figures.extend([
            Figure::new(format!("{name}: CPU at rest"), cpu, "% of a core"),
            Figure::new(format!("{name}: durable writes, {callers} callers"), rate, "a second"),
            Figure::new(format!("{name}: one caller's write, median"), alone, "ms"),
        ]);
        costs.push(1.0 / rate / size);
    }
    let rise = costs.windows(2).map(|pair| pair[1] / pair[0]).fold(0.0, f64::max);
    let what = "the steepest rise of a write's cost, over that of the size";
    figures.push(Figure::new(what, rise, "times").at_most(SLACK));
    figures
}
