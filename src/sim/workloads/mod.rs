//! The built-in workloads, with their actors and their checks. All but the basic ones use only what
//! an application's own would use.

mod architect;
pub(super) mod basic;
mod cache;
pub(super) mod counter;
mod crash_loop;
mod jobs;
mod messages;
mod pipelines;
mod resources;
mod routing;
pub(crate) mod timers;
mod workflows;

use super::{
    Simulation,
    scenario::{OTHER_WORKLOADS, ScenarioSpec},
};

/// Adds each workload that the scenario names, unless the application has its own of that name.
pub(super) fn equip(application: &Simulation, spec: &ScenarioSpec) -> Simulation {
    let mut spec = spec.clone();
    spec.workloads.retain(|workload| !application.workloads.contains_key(&workload.kind));
    let mut simulation = application.clone();
    for kind in OTHER_WORKLOADS {
        // Workloads that share their state are added together.
        if !spec.has_workload(kind) || simulation.workloads.contains_key(kind) {
            continue;
        }
        let add = match kind {
            "database_read" | "database_write" | "database_resize" => resources::equip,
            "hot_table" => architect::hot_table,
            "near_reads" => architect::near_reads,
            "queries" => architect::queries,
            "slow_stage" => architect::slow_stage,
            "failing_child" => architect::failing_child,
            "cache_tiers" | "cache_split" => cache::equip,
            "queue" => jobs::equip,
            "pipeline" => pipelines::equip,
            "crash_loop" => crash_loop::equip,
            "routed" => routing::equip,
            "timers" => timers::equip,
            "sagas" => workflows::equip,
            "messages" => messages::equip,
            _ => unreachable!("the workload {kind} is only in the catalog"),
        };
        simulation = add(simulation, &spec);
    }
    // One that was added along with another may have replaced the application's.
    simulation.workloads.extend(application.workloads.clone());
    simulation
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::{Report, Scenario};

    fn play(simulation: &Simulation, kinds: [&str; 2]) -> Report {
        let workloads = kinds.map(|kind| format!("{{kind = '{kind}', rate = 20}}")).join(", ");
        let text = format!(
            "duration = '1s'\nworkload = [{workloads}]\ncluster.nodes = 1\n\
             settings.cluster.shards = 2\nexpect.recovery = '1s'"
        );
        simulation.run(&Scenario::parse("test", &text, &[]).unwrap(), 1)
    }

    #[test]
    fn an_applications_workload_is_not_replaced_by_a_built_in_one_that_has_its_name() {
        for [own, other] in [["queries", "hot_table"], ["database_write", "database_read"]] {
            let simulation = Simulation::default().workload(own, async |_, _| Err("never"));
            let report = play(&simulation, [own, other]).to_string();
            assert!(report.contains(&format!("no operation of the workload `{own}`")), "{report}");
        }
    }

    #[test]
    fn every_workload_of_the_catalog_exists() {
        for kind in OTHER_WORKLOADS {
            let text = format!("duration = '1s'\nworkload = [{{kind = '{kind}', rate = 1}}]");
            let scenario = Scenario::parse("test", &text, &[]).unwrap();
            assert!(equip(&Simulation::default(), &scenario.spec).workloads.contains_key(kind));
        }
    }

    #[test]
    fn a_scenario_may_name_one_kind_of_workload_twice() {
        let report = play(&Simulation::default(), ["queries"; 2]);
        assert!(report.passed, "{report}");
    }
}
