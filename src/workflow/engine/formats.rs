//! Keeps a workflow from storing what some node could not read.

use super::state::{Engine, Run};
use crate::{
    shard::{Format, Need},
    workflow::{
        BlockCause, Blockage, EventKind,
        limits::split_key,
        machine::{Command, CommandDetail},
    },
};

/// About what it takes to record a first use.
const PENDING_REST_MS: u64 = 100;

/// Each look replays the workflow and writes its head.
const UPGRADE_REST_MS: u64 = 5_000;

impl Engine<'_> {
    /// Puts off the turn that gave `commands`, if one of them needs what is not in use. The event
    /// stays in its line, and the code is given it again.
    pub(super) fn put_off(&mut self, run: &mut Run, commands: &[Command]) -> bool {
        let mut needs = Vec::new();
        let mut steps = Vec::new();
        for command in commands {
            for need in self.needs(split_key(&run.key).0, command).into_iter().flatten() {
                needs.push(need);
                steps.push(command.event.step);
            }
        }
        let rest = match self.transaction.shard().releases.check_all(&needs) {
            Ok(None) => return false,
            Ok(Some(_)) => PENDING_REST_MS,
            Err((at, reason)) => {
                let blockage = Blockage::new(BlockCause::AwaitsUpgrade, steps[at], reason);
                // Under another instance's number, so that this one tries it again.
                run.head.blocked = Some((Box::new(blockage), !self.instance));
                UPGRADE_REST_MS
            }
        };
        run.machine = None;
        run.is_changed = true;
        run.head.resume_at = Some(self.now() + rest);
        true
    }

    fn needs(&self, kind: &str, Command { event, detail }: &Command) -> [Option<Need>; 2] {
        if let CommandDetail::Activity { queue, .. } = detail {
            return [Format::activity(&event.name), Format::tasks(queue)].map(|it| Some(it.at(1)));
        }
        let start = |kind: &str| self.transaction.shard().releases.written(Format::workflow(kind));
        let need = match event.kind {
            EventKind::ChildStarted | EventKind::DetachedStarted => start(&event.name),
            EventKind::ContinuedAsNew => start(kind),
            EventKind::VersionMarked => Format::patch(kind, &event.name).at(1),
            EventKind::EntityCalled => {
                let (kind, command) = split_key(&event.name);
                Format::command(kind, command).at(1)
            }
            _ => return [None, None],
        };
        [Some(need), None]
    }
}
