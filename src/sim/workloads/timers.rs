//! The workload `timers`: reminders, delayed jobs and workflows' timers that are days away, and
//! workflows that have just ended. No run lasts that long, so all must still be there at its end.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use parking_lot::Mutex;

use super::counter::{Counter, CounterCommand};
use crate::{
    entity::Durable,
    jobs::QueueSpec,
    node::{Builder, Node},
    sim::{Operation, Simulation, scenario::ScenarioSpec},
    workflow::{self, Workflow},
};

/// Of every timer, and of the retention.
pub(crate) const DELAY: Duration = Duration::from_secs(3 * 86_400);

const QUEUE: &str = "sim.timers";
const SLEEPER: Workflow<(), ()> = Workflow::new("sim.sleeper");
const ENDED: Workflow<(), ()> = Workflow::new("sim.ended");

type Error = Box<dyn std::error::Error>;

/// How many of each kind have come to their end.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Fired {
    pub(crate) reminders: u64,
    pub(crate) jobs: u64,
    pub(crate) sleeps: u64,
    pub(crate) forgotten_workflows: u64,
}

pub(super) fn equip(simulation: Simulation, _: &ScenarioSpec) -> Simulation {
    let acknowledged = Arc::<Mutex<Vec<u64>>>::default();
    let at_end = acknowledged.clone();
    simulation
        .hosting(describe_without_counter)
        .workload("timers", move |node, operation: Operation| {
            let acknowledged = acknowledged.clone();
            async move {
                set(&node, operation.id).await.map(|()| acknowledged.lock().push(operation.id))
            }
        })
        .invariant("nothing_fired_or_was_forgotten_early", move |node| {
            let ids = at_end.lock().to_vec();
            async move {
                match fired(&node, &ids).await.map_err(|error| error.to_string())? {
                    none if none == Fired::default() => Ok(()),
                    some => Err(format!("of {} each: {some:?}", ids.len())),
                }
            }
        })
}

/// For a cluster outside a simulation.
#[cfg(test)]
pub(crate) fn describe(builder: Builder) -> Builder {
    describe_without_counter(builder).entity(super::counter::entity())
}

fn describe_without_counter(builder: Builder) -> Builder {
    builder
        .queue(QueueSpec::<u64>::new(QUEUE))
        .workflow(SLEEPER.runs(async |ctx, ()| ctx.sleep(DELAY).await))
        .workflow(ENDED.runs(async |_, ()| Ok(())).retention(DELAY))
}

/// Sets one timer of each kind, and runs one workflow to its end.
pub(crate) async fn set(node: &Node, id: u64) -> Result<(), Error> {
    let key = id.to_string();
    ask_alarm(node, id, CounterCommand::IncrementAfter(DELAY)).await?;
    node.queue::<u64>(QUEUE)?.enqueue(&id).after(DELAY).await?;
    node.workflow(SLEEPER, &key).start(&()).await?;
    Ok(node.workflow(ENDED, &key).run(&()).await?)
}

/// Among what was [`set`] under `ids`.
pub(crate) async fn fired(node: &Node, ids: &[u64]) -> Result<Fired, Error> {
    let read = async |id: &u64| {
        let key = id.to_string();
        let has_rung = ask_alarm(node, *id, CounterCommand::Add(0)).await? > 0;
        let has_woken = match node.workflow(SLEEPER, &key).describe().await {
            Err(workflow::Error::NotFound) => true,
            found => found?.summary.status.has_ended(),
        };
        let is_forgotten = match node.workflow(ENDED, &key).describe().await {
            Err(workflow::Error::NotFound) => true,
            found => found.map(|_| false)?,
        };
        Ok::<_, Error>((has_rung, has_woken, is_forgotten))
    };
    // Nobody works on the queue, so a job that has come due stays ready.
    let jobs = node.queue::<u64>(QUEUE)?.status().await?.ready;
    let mut fired = Fired { jobs, ..Fired::default() };
    for (has_rung, has_woken, is_forgotten) in try_join_all(ids.iter().map(read)).await? {
        fired.reminders += u64::from(has_rung);
        fired.sleeps += u64::from(has_woken);
        fired.forgotten_workflows += u64::from(is_forgotten);
    }
    Ok(fired)
}

/// An alarm is a counter that its reminder increments.
async fn ask_alarm(node: &Node, id: u64, command: CounterCommand) -> Result<u64, String> {
    let alarm = node.sharded::<Durable<Counter>>(&format!("alarm-{id}"));
    alarm.ask(command).await.map_err(|error| error.to_string())
}
