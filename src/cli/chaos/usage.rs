//! What the nodes take of the machine, and the rule that it must level off.
//!
//! The rule halves the time after a warm-up, and compares the halves' medians. A leak raises the
//! median, while a burst during a fault and the saw-tooth of the store's tables hardly do.

use std::{fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use bytesize::ByteSize;
use serde::Serialize;

use crate::{
    cli::output,
    codec::units::duration,
    ids::NodeName,
    sim::{check::CheckResult, names::node_name},
};

/// The rows of the table for each node.
const PERIODS: u32 = 6;

/// Fewer readings make no median that one odd moment could not decide.
const READINGS_MIN: usize = 3;

const MIB: u64 = 1024 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Resource {
    Memory,
    Disk,
    Files,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct UsageReading {
    pub(super) at: Duration,
    pub(super) node: usize,
    pub(super) resource: Resource,
    /// Changes when the amount starts anew: with the process, or for the disk with a wipe.
    pub(super) incarnation: usize,
    pub(super) amount: u64,
}

/// One node in one part of the run.
#[derive(Serialize)]
pub(super) struct Period {
    node: NodeName,
    until_ms: u64,
    /// How many processes it had.
    processes: usize,
    memory_bytes: Option<Level>,
    disk_bytes: Option<Level>,
    open_files: Option<Level>,
}

#[derive(Clone, Copy, Serialize)]
struct Level {
    median: u64,
    most: u64,
}

impl Resource {
    const ALL: [Self; 3] = [Self::Memory, Self::Disk, Self::Files];

    /// The growth from `level` that is still no leak.
    fn allowance(self, level: u64) -> u64 {
        match self {
            // The allocator keeps some of what a burst took.
            Self::Memory => (level / 10).max(4 * MIB),
            // Tables grow by checkpoints, and shrink by compactions.
            Self::Disk => (level / 4).max(16 * MIB),
            // Connections and the store's tables come and go.
            Self::Files => (level / 10).max(8),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Files => "open files",
        }
    }

    fn show(self, amount: u64) -> String {
        match self {
            Self::Memory | Self::Disk => ByteSize(amount).to_string(),
            Self::Files => amount.to_string(),
        }
    }
}

/// Judges each node's resources that did not start anew between `from` and `until`. Each resource
/// must have such a node.
pub(super) fn levels_off(
    readings: &[UsageReading],
    from: Duration,
    until: Duration,
) -> CheckResult {
    let middle = (from + until) / 2;
    let mut findings = Vec::new();
    let mut is_level = true;
    for resource in Resource::ALL {
        let compare = |node| {
            let [early, late] = [(from, middle), (middle, until)]
                .map(|(from, until)| select(readings, node, resource, from, until));
            let is_known = early.len().min(late.len()) >= READINGS_MIN;
            let is_one_incarnation = early.first()?.incarnation == late.last()?.incarnation;
            (is_known && is_one_incarnation).then_some((
                node,
                level(&early)?.median,
                level(&late)?.median,
            ))
        };
        let mut changes = Vec::new();
        for (node, early, late) in (0..nodes(readings)).filter_map(compare) {
            let [before, after, allowed] =
                [early, late, resource.allowance(early)].map(|amount| resource.show(amount));
            let change = format!("{} {before} to {after}", node_name(node));
            let grows = late > early + resource.allowance(early);
            changes.push(if grows { format!("{change} (GREW by over {allowed})") } else { change });
            is_level &= !grows;
        }
        if changes.is_empty() {
            changes.push(format!("UNKNOWN, since no node kept its own from {from:?} to the end"));
            is_level = false;
        }
        findings.push(format!("{}: {}", resource.name(), changes.join(", ")));
    }
    if is_level { Ok(findings.join("; ")) } else { Err(findings.join("; ")) }
}

pub(super) fn periods(readings: &[UsageReading], duration: Duration) -> Vec<Period> {
    let period = |node, number| {
        let from = duration * number / PERIODS;
        let until = duration * (number + 1) / PERIODS;
        let [memory, disk, files] = Resource::ALL.map(|it| select(readings, node, it, from, until));
        Period {
            node: node_name(node),
            until_ms: until.as_millis() as u64,
            processes: memory.chunk_by(|one, next| one.incarnation == next.incarnation).count(),
            memory_bytes: level(&memory),
            disk_bytes: level(&disk),
            open_files: level(&files),
        }
    };
    (0..nodes(readings)).flat_map(|node| (0..PERIODS).map(move |it| period(node, it))).collect()
}

pub(super) fn table(periods: &[Period]) -> String {
    let row = |it: &Period| {
        let cell = |resource: Resource, level: Option<Level>| match level {
            Some(it) => format!("{} ({})", resource.show(it.median), resource.show(it.most)),
            None => "-".into(),
        };
        [
            it.node.to_string(),
            duration::format(Duration::from_millis(it.until_ms)),
            it.processes.to_string(),
            cell(Resource::Memory, it.memory_bytes),
            cell(Resource::Disk, it.disk_bytes),
            cell(Resource::Files, it.open_files),
        ]
    };
    let head = ["NODE", "UNTIL", "PROCESSES", "MEMORY (MOST)", "DISK (MOST)", "OPEN FILES (MOST)"];
    output::table(head, periods.iter().map(row))
}

fn nodes(readings: &[UsageReading]) -> usize {
    readings.iter().map(|it| it.node + 1).max().unwrap_or(0)
}

fn select(
    readings: &[UsageReading],
    node: usize,
    resource: Resource,
    from: Duration,
    until: Duration,
) -> Vec<UsageReading> {
    let is_wanted = |it: &&UsageReading| (it.node, it.resource) == (node, resource);
    readings.iter().filter(is_wanted).filter(|it| (from..until).contains(&it.at)).copied().collect()
}

fn level(readings: &[UsageReading]) -> Option<Level> {
    let mut amounts: Vec<_> = readings.iter().map(|it| it.amount).collect();
    amounts.sort_unstable();
    Some(Level { median: *amounts.get(amounts.len() / 2)?, most: *amounts.last()? })
}

/// Only Linux tells, and only of a live process.
pub(super) fn resident_bytes(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// Sockets included. Only Linux tells.
pub(super) fn open_files(process: u32) -> Option<u64> {
    Some(fs::read_dir(format!("/proc/{process}/fd")).ok()?.count() as u64)
}

/// Counts blocks, which leaves out the holes of sparse files. What vanishes meanwhile counts as 0.
pub(super) fn disk_bytes(folder: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(it) if it.is_dir() => disk_bytes(&entry.path()),
        Ok(it) => it.blocks() * 512,
        Err(_) => 0,
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(size).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The life and the amount at each second.
    type Course<'a> = &'a dyn Fn(u64) -> (usize, u64);

    /// Half an hour, of which the first third is the warm-up. All but `resource` stays flat.
    fn judge(resource: Resource, nodes: &[Course<'_>]) -> CheckResult {
        let mut readings = Vec::new();
        for (node, course) in nodes.iter().enumerate() {
            for (second, it) in (0..1800).flat_map(|at| Resource::ALL.map(|it| (at, it))) {
                let (incarnation, amount) = if it == resource { course(second) } else { (0, 50) };
                let at = Duration::from_secs(second);
                readings.push(UsageReading { at, node, resource: it, incarnation, amount });
            }
        }
        levels_off(&readings, Duration::from_secs(600), Duration::from_secs(1800))
    }

    #[test]
    fn a_slow_leak_of_any_resource_on_any_node_fails() {
        for (resource, level, a_minute) in [
            (Resource::Memory, 60 * MIB, MIB),
            (Resource::Disk, 60 * MIB, 4 * MIB),
            (Resource::Files, 30, 1),
        ] {
            let flat = |_| (0, level);
            let leak = |at| (0, level + a_minute * at / 60);
            assert!(judge(resource, &[&flat, &flat]).is_ok());
            let finding = judge(resource, &[&flat, &leak]).unwrap_err();
            let part = finding.split("; ").find(|part| part.contains("GREW")).unwrap();
            assert!(part.starts_with(resource.name()) && part.ends_with(')'), "{finding}");
        }
    }

    #[test]
    fn a_warm_up_a_burst_and_a_saw_tooth_pass_but_hide_no_leak() {
        let warm_up = |at: u64| (0, at.min(600) * MIB);
        let burst = |at| (0, if (1500..1600).contains(&at) { 900 * MIB } else { 60 * MIB });
        assert!(judge(Resource::Memory, &[&warm_up, &burst]).is_ok());
        for cycle in [100, 250, 400, 550] {
            let saw = |at| (0, 20 * MIB + 64 * MIB * (at % cycle) / cycle);
            assert!(judge(Resource::Disk, &[&saw]).is_ok(), "{cycle}");
            let leak = |at| (0, saw(at).1 + at * MIB / 10);
            assert!(judge(Resource::Disk, &[&leak]).is_err(), "{cycle}");
        }
    }

    #[test]
    fn restarts_that_would_hide_a_leak_prove_nothing() {
        let restarted = |at| (at as usize / 300, (at % 300) * MIB);
        assert!(judge(Resource::Memory, &[&restarted]).unwrap_err().contains("memory: UNKNOWN"));
        let finding = judge(Resource::Memory, &[&restarted, &|_| (0, MIB)]).unwrap();
        assert!(finding.starts_with("memory: b 1.0 MiB to 1.0 MiB;"), "{finding}");
        assert!(judge(Resource::Memory, &[]).is_err());
    }

    #[test]
    fn the_disk_counts_what_is_written_in_every_subfolder_and_no_hole() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("store")).unwrap();
        let mut file = fs::File::create(folder.path().join("store/sparse")).unwrap();
        let noise: Vec<_> = (0..MIB).map(|_| fastrand::u8(..)).collect();
        std::io::Write::write_all(&mut file, &noise).unwrap();
        file.set_len(64 * MIB).and_then(|()| file.sync_all()).unwrap();
        assert!((MIB..8 * MIB).contains(&disk_bytes(folder.path())));
    }
}
