//! What one party's load costs the others, on three processes with default settings. Exits 1 if a
//! figure misses its goal. It needs Linux.
//!
//! `cargo bench --bench isolation -- [shop] [neighbours] [listings] [--seconds N] [--help]`
//!
//! | Row | Load | Judged by |
//! |---|---|---|
//! | `shop` | 3,000 accounts pay one shop as fast as they can, for 70 s | When payments between other accounts arrive |
//! | `neighbours` | A poisoned entity, a hot entity and a flooded workflow | The p99 of other keys, against the same load spread over many keys |
//! | `listings` | 24 filtered listings of 200,000 workflows at once | That they end, and the p99 of calls meanwhile |
//!
//! Each node makes a third of the calls. A percentile is that of the worst node.

mod bank;
mod loads;
#[path = "../rig/mod.rs"]
mod rig;
#[path = "../shared/mod.rs"]
mod shared;

use std::{process::ExitCode, time::Instant};

use clap::Parser;

use self::{
    rig::{ClusterSpec, Rig},
    shared::{Figure, Options, Report, median, number},
};

const NODES: u64 = 3;

/// Measures what one party's load costs the others, and checks every result.
#[derive(Parser)]
struct Arguments {
    /// How long each load lasts. The default is 70 for shop, and 30 for neighbours
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..=120))]
    seconds: Option<u64>,
    /// How often neighbours plays its two loads. The default is 3
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    rounds: Option<u64>,
    /// The calls a second of each load of neighbours. The default is 4,500
    #[arg(long, value_parser = clap::value_parser!(u64).range(NODES..))]
    rate: Option<u64>,
    /// How many workflows there are for listings. The default is 200,000
    #[arg(long, value_parser = clap::value_parser!(u64).range(NODES..))]
    workflows: Option<u64>,
    #[command(flatten)]
    options: Options,
}

impl Arguments {
    fn millis(&self, full_seconds: u64) -> u64 {
        self.seconds.unwrap_or(self.options.pick(full_seconds, 2)) * 1000
    }

    /// The calls a second of each kind that each node makes to the other keys.
    fn bystander_rate(&self) -> u64 {
        self.options.pick(50, 5)
    }
}

type Row = fn(&Arguments) -> Vec<Figure>;

const ROWS: [(&str, Row); 3] = [("shop", shop), ("neighbours", neighbours), ("listings", listings)];

fn main() -> ExitCode {
    if shared::is_node() {
        return rig::node::run(loads::APPLICATION);
    }
    let arguments: Arguments = shared::arguments();
    arguments.options.check_names(&ROWS.map(|(name, _)| name));
    let mut report = Report::new(&arguments.options);
    for (name, row) in ROWS.into_iter().filter(|(name, _)| arguments.options.wants(name)) {
        report.add(name, row(&arguments));
    }
    report.end()
}

fn start() -> Rig {
    ClusterSpec::nodes(NODES as usize).start()
}

/// The sum and the greatest, over the nodes, of each figure of their answers.
fn ask_all<const N: usize>(rig: &mut Rig, order: &str) -> ([f64; N], [f64; N]) {
    let answers = rig.ask_all(order);
    assert!(answers.iter().all(|it| it.len() == N), "{order:?} was answered with {answers:?}");
    let column = |at: usize| answers.iter().map(move |it| it[at]);
    let sums = std::array::from_fn(|at| column(at).sum());
    (sums, std::array::from_fn(|at| column(at).fold(0.0, f64::max)))
}

fn shop(arguments: &Arguments) -> Vec<Figure> {
    let mut rig = start();
    let payers = arguments.options.pick(3000, 30) / NODES;
    let millis = arguments.millis(70);
    let order = format!("pay_shop {payers} {} {millis}", arguments.bystander_rate());
    let ([accepted, refused, unknown, others], _) = ask_all(&mut rig, &order);
    let load_ended = Instant::now();
    let received = rig.ask("received_by_shop")[0];
    let ([paid], _) = ask_all(&mut rig, &format!("paid_to_shop {payers}"));
    let in_the_end = rig.ask(&format!("await_shop {paid}"))[0];
    let draining = load_ended.elapsed().as_secs_f64();
    let ([arrived, _, _, _], [_, p50, p99, longest]) =
        ask_all(&mut rig, &format!("arrivals {others}"));
    let unaccounted = (accepted - paid).max(paid - accepted - unknown).max(0.0);
    let rate = |count: f64| count * 1000.0 / millis as f64;
    vec![
        Figure::new("other payments", others, ""),
        Figure::new("until they arrive, p50", p50, "ms"),
        Figure::new("until they arrive, p99", p99, "ms").at_most(1000.0),
        Figure::new("until they arrive, longest", longest, "ms"),
        Figure::new("those that were refused, or never arrived", others - arrived, "").at_most(0.0),
        Figure::new("payments to the shop, accepted", rate(accepted), "a second"),
        Figure::new("refused", rate(refused), "a second"),
        Figure::new("of unknown outcome", unknown, ""),
        Figure::new("received by the shop", rate(received), "a second"),
        Figure::new("on their way when the load ended", (paid - received).max(0.0), ""),
        Figure::new("the further wait for those", draining, "s"),
        Figure::faults("paid against what the payers were told", unaccounted, "payments"),
        Figure::faults(
            "paid and not received, or the reverse",
            (paid - in_the_end).abs(),
            "payments",
        ),
    ]
}

/// What the other keys saw beside one load.
struct Beside {
    /// Of writes, of signals, and of the arrival of payments, in milliseconds.
    p99: [f64; 3],
    failed: f64,
    /// The share of the load's own calls that were not accepted, in percent.
    shed: f64,
}

/// Each load has a new cluster, so that it inherits no backlog.
fn beside(arguments: &Arguments, is_hostile: bool) -> Beside {
    let mut rig = start();
    let load_rate = arguments.rate.unwrap_or(arguments.options.pick(4500, 45)) / NODES;
    let hostile = u64::from(is_hostile);
    rig.ask_all("prepare_neighbours");
    let rate = arguments.bystander_rate();
    let order = format!("neighbours {hostile} {load_rate} {rate} {}", arguments.millis(30));
    let ([offered, accepted, payments, failed, ..], [.., writes, signals]) =
        ask_all::<6>(&mut rig, &order);
    let ([arrived, _, _, _], [_, _, arrivals, _]) =
        ask_all(&mut rig, &format!("arrivals {payments}"));
    Beside {
        p99: [writes, signals, arrivals],
        failed: failed + payments - arrived,
        shed: 100.0 * (offered - accepted) / offered,
    }
}

fn neighbours(arguments: &Arguments) -> Vec<Figure> {
    let rounds = arguments.rounds.unwrap_or(arguments.options.pick(3, 1));
    let (harmless, hostile): (Vec<_>, Vec<_>) =
        (0..rounds).map(|_| (beside(arguments, false), beside(arguments, true))).unzip();
    let mut figures = Vec::new();
    for (at, what) in ["writes", "signals", "arrival of payments"].into_iter().enumerate() {
        let [calm, beset] = [&harmless, &hostile].map(|it| median(it.iter().map(|it| it.p99[at])));
        figures.extend([
            Figure::new(format!("{what}, p99 beside harmless load"), calm, "ms"),
            Figure::new(format!("{what}, p99 beside the three"), beset, "ms"),
            Figure::new(format!("{what}, the ratio"), beset / calm, "times").at_most(2.0),
        ]);
    }
    for (load, rounds) in [("harmless load", &harmless), ("the three", &hostile)] {
        let failed = rounds.iter().map(|it| it.failed).sum();
        let shed = median(rounds.iter().map(|it| it.shed));
        figures.extend([
            Figure::new(format!("failed calls of other keys beside {load}"), failed, "")
                .at_most(0.0),
            Figure::new(format!("calls of {load} that were not accepted"), shed, "%"),
        ]);
    }
    figures
}

fn listings(arguments: &Arguments) -> Vec<Figure> {
    let mut rig = start();
    let each = arguments.workflows.unwrap_or(arguments.options.pick(200_000, 300)).div_ceil(NODES);
    let ([matching], _) = ask_all(&mut rig, &format!("run_workflows {each}"));
    let rate = 4 * arguments.bystander_rate();
    let (_, [quiet_p99]) = ask_all(&mut rig, &format!("write {rate} 3000"));
    let ([unfinished, wrong, refusals, failed, ..], [.., slowest, p99]) =
        ask_all::<6>(&mut rig, &format!("list {} {matching} {rate}", 24 / NODES));
    let workflows = number((each * NODES) as f64);
    vec![
        Figure::new(format!("the slowest of 24 listings of {workflows} workflows"), slowest, "s"),
        Figure::new("pages that had to be asked for again", refusals, ""),
        Figure::new("listings that did not end", unfinished, "").at_most(0.0),
        Figure::faults("listings that ended with the wrong workflows", wrong, ""),
        Figure::new("writes, p99 before", quiet_p99, "ms"),
        Figure::new("writes, p99 meanwhile", p99, "ms"),
        Figure::new("writes that failed meanwhile", failed, "").at_most(0.0),
    ]
}
