//! Fuzzes whatever a busy cluster decodes: packets, frames, requests, log entries, stored records.

use super::*;
use crate::{
    codec::fuzz::Harvest,
    sim::{Scenario, Simulation},
};

const KINDS: [&str; 7] = ["counter", "room", "jobs", "queue", "routed", "sagas", "cache_tiers"];

const BUSY: &str = r#"
    duration = "3s"
    cluster = { nodes = 3 }
    settings = { cluster = { shards = 4, secret = "a scenario may have one" } }
    fault = [
        { at = "500ms", kind = "join" },
        { at = "1s", kind = "crash", for = "1s" },
    ]
"#;

#[test]
fn all_that_a_cluster_decodes() {
    let workloads = KINDS.map(|kind| format!("[[workload]]\nkind = '{kind}'\nrate = 5\n"));
    let scenario = Scenario::parse("busy", &(BUSY.to_owned() + &workloads.concat()), &[]).unwrap();
    let harvest = Harvest::default();
    let on_its_thread = harvest.clone();
    // Some checks need more calls than these to pass. Only what the run decodes matters here.
    let _ = Simulation::default().run_after(&scenario, 1, move |_| on_its_thread.begin());

    harvest.begin();
    let (mut cluster, _) = cluster(1, 2);
    let _subscription =
        cluster.on(0, async |node| node.topic::<u64>("news").subscribe().await.unwrap());
    cluster.on(1, async |node| node.topic::<u64>("news").publish(&7).await.unwrap());
    cluster.run_for(millis(100));

    let (names, targets): (Vec<_>, Vec<_>) = harvest.targets().into_iter().unzip();
    let findings: Vec<_> = targets.into_iter().filter_map(|it| it.findings(200).err()).collect();
    assert!(findings.is_empty(), "{}", findings.join("\n"));
    let expected = ["shard::wire::Packet", "remote::wire::Frame", "topic::wire::Frame", "::Roster"];
    for part in expected.into_iter().chain(["log entry", "writes", "page", "jobs::records"]) {
        assert!(names.iter().any(|name| name.contains(part)), "no {part} among {names:#?}");
    }
}
