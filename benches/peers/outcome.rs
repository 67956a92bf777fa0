//! What the rounds of one row come to, as JSON and as a table.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{
    rows::Row,
    shared::{Spread, number},
    sides::Side,
};

/// Each side's figure in each round.
pub type Rounds = BTreeMap<Side, Vec<f64>>;

#[derive(Serialize)]
pub struct RowResult {
    pub id: &'static str,
    ours: Option<f64>,
    peer: Option<f64>,
    pub peer_name: String,
    unit: &'static str,
    /// Of the two medians. There is none unless every peer that counts was measured.
    pub ratio: Option<f64>,
    pub target: Option<f64>,
    rounds: usize,
    ours_spread: Option<Spread>,
    peer_spread: Option<Spread>,
    /// Of the ratios within each round.
    pub ratio_spread: Option<Spread>,
    peers: Vec<Peer>,
    /// The command for the peers that are missing.
    install: Option<String>,
    /// The sides that failed a check, or did not run.
    failed: Vec<String>,
}

#[derive(Serialize)]
struct Peer {
    name: String,
    /// Whether the ratio is to the best of those that include it.
    counts: bool,
    #[serde(flatten)]
    spread: Spread,
}

impl RowResult {
    pub fn new(
        row: &Row,
        rounds: &Rounds,
        missing: &BTreeMap<Side, &str>,
        failed: &[Side],
    ) -> Self {
        let each = |side| rounds.get(&side).into_iter().flatten().copied();
        let spread = |side| Spread::of(each(side));
        let all: Option<Vec<_>> = row.against.iter().map(|&it| Some((it, spread(it)?))).collect();
        let lead = |(_, peer): &(Side, Spread)| row.ratio(1.0, peer.median);
        let best = all.and_then(|all| all.into_iter().min_by(|a, b| lead(a).total_cmp(&lead(b))));
        let ours = spread(Side::Greenroom);
        let peer = best.map(|(_, spread)| spread);
        let ratios = best.into_iter().flat_map(|(best, _)| each(Side::Greenroom).zip(each(best)));
        let names: Vec<_> = row.against.iter().map(|it| it.name()).collect();
        let peers = row.peers().filter_map(|it| {
            Some(Peer { name: it.name(), counts: row.against.contains(&it), spread: spread(it)? })
        });
        let mut install: Vec<_> =
            missing.iter().filter(|(side, _)| row.has(**side)).map(|(_, it)| *it).collect();
        install.dedup();
        Self {
            id: row.id,
            ours: ours.map(|it| it.median),
            peer: peer.map(|it| it.median),
            peer_name: best.map_or(names.join(", "), |(side, _)| side.name()),
            unit: row.unit,
            ratio: ours.zip(peer).map(|(ours, peer)| row.ratio(ours.median, peer.median)),
            target: row.target,
            rounds: rounds.values().map(Vec::len).max().unwrap_or(0),
            ours_spread: ours,
            peer_spread: peer,
            ratio_spread: Spread::of(ratios.map(|(ours, peer)| row.ratio(ours, peer))),
            peers: peers.collect(),
            install: (!install.is_empty()).then(|| install.join(" && ")),
            failed: failed.iter().filter(|&&it| row.has(it)).map(|it| it.name()).collect(),
        }
    }

    fn remarks(&self, is_brief: bool) -> Vec<String> {
        let verdict = self.ratio.zip(self.target).filter(|_| !is_brief).map(|(ratio, target)| {
            format!("{} {target}", if ratio >= target { "meets" } else { "MISSES" })
        });
        let others = self.peers.iter().filter(|it| it.name != self.peer_name);
        let others = others.map(|it| format!("{} {}", it.name, number(it.spread.median)));
        let install = self.install.iter().map(|command| format!("to install: {command}"));
        let failed = self.failed.iter().map(|side| format!("{side} FAILED"));
        verdict.into_iter().chain(others).chain(install).chain(failed).collect()
    }
}

/// Each figure is a median, with the least and the most of the rounds.
pub fn print_table(outcomes: &[RowResult], is_brief: bool) {
    let cell = |median: Option<f64>, spread: Option<Spread>| match median.zip(spread) {
        Some((median, Spread { min, max, .. })) if min < max => {
            format!("{} ({} to {})", number(median), number(min), number(max))
        }
        _ => median.map_or("-".into(), number),
    };
    let mut lines = vec![["", "", "greenroom", "peer", "", "ratio", ""].map(String::from)];
    lines.extend(outcomes.iter().map(|it| {
        [
            it.id.into(),
            it.unit.into(),
            cell(it.ours, it.ours_spread),
            it.peer_name.clone(),
            cell(it.peer, it.peer_spread),
            cell(it.ratio, it.ratio_spread),
            it.remarks(is_brief).join("; "),
        ]
    }));
    let width = |at: usize| lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0);
    for line in &lines {
        let cells = line.iter().enumerate().map(|(at, cell)| format!("{cell:0$}", width(at)));
        println!("{}", cells.collect::<Vec<_>>().join("  ").trim_end());
    }
}
