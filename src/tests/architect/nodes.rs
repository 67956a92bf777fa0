//! Nodes that are added, removed and replaced.

use super::*;
use crate::{
    architect::{Provision, Provisioner},
    codec::BoxError,
    sim::Probe,
};

/// Tells the test what to add, or else to remove.
struct Clerk(Probe<(bool, Provision)>);

impl Provisioner for Clerk {
    async fn add(&self, order: &Provision) -> Result<(), BoxError> {
        self.0.record((true, order.clone()));
        Ok(())
    }

    async fn remove(&self, order: &Provision) -> Result<(), BoxError> {
        self.0.record((false, order.clone()));
        Ok(())
    }

    fn may_remove(&self, node: &NodeName) -> bool {
        number(node) >= 3
    }
}

#[test]
fn a_saturated_cluster_gets_a_node_from_its_provisioner_and_gives_it_back_drained() {
    let orders = Probe::new();
    let shared = orders.clone();
    let (mut cluster, _) = theatre(1, Topology::default(), move |mut builder| {
        builder.config.actors.schedulers = 1;
        builder.config.architect.sustain = secs(10);
        builder.provisioner(Clerk(shared.clone()))
    });
    cluster.fill_cache(0, 50);
    let keys = [0, 1, 2].map(|node| cluster.keys_on(node)).concat();
    let load = cluster.load(0, 150.0, async move |node, drawn| {
        let _ =
            room(&node, &keys[(drawn * keys.len() as f64) as usize]).ask(Play(millis(20))).await;
    });
    let (is_added, order) = cluster.expect(&orders);
    assert_eq!((is_added, order.nodes, order.seeds.len()), (true, 4, 3));
    assert!(cluster.on(1, async |node| node.desired_nodes()) >= Some(4));
    cluster.add();
    cluster.decides(40, Action::AddNode, Outcome::Verified);

    drop(load);
    let (is_added, order) = cluster.expect(&orders);
    assert_eq!((is_added, order.node, order.nodes), (false, name(3), 3), "{}", cluster.story());
    cluster.decides(20, Action::RemoveNode, Outcome::Verified);
    assert_eq!((cluster.running().len(), cluster.cached(0, 50)), (3, 50));
    assert_eq!(cluster.on(1, async |node| node.desired_nodes()), Some(3));
}

#[test]
fn the_next_leader_gives_back_an_ordered_node_that_never_joins() {
    let orders = Probe::new();
    let shared = orders.clone();
    let (mut cluster, _) = theatre(1, Topology::default(), move |mut builder| {
        builder.config.architect.provision_timeout = secs(10);
        builder.provisioner(Clerk(shared.clone()))
    });
    let ordered: NodeName = "auto-1".parse().unwrap();
    let leader = (0..3).find(|&index| {
        let ordered = ordered.clone();
        cluster.on(index, async move |node| {
            let amended = node.shards().amend(|roster| {
                roster.begin_provisioning(ordered, Some(roster.members.keys().cloned().collect()));
            });
            amended.await.unwrap()
        })
    });
    cluster.crash(leader.unwrap());
    let (is_added, order) = cluster.expect(&orders);
    assert_eq!((is_added, order.node, order.nodes), (false, ordered, 3));
    cluster.run_for(secs(5));
    let other = (leader.unwrap() + 1) % 3;
    assert!(
        cluster.on(other, async |node| node.shards().roster().unwrap().provisioning().is_none())
    );
}

#[test]
fn a_lost_nodes_replicas_are_placed_once_there_is_a_node_for_them() {
    let (mut cluster, _) = cluster_with(2, 3, |config| config.architect.replace_after = secs(5));
    cluster.fill_cache(0, 100);
    cluster.run_for(secs(1));
    cluster.crash(2);
    cluster.run_for(secs(15));
    let rejected = cluster.decisions(Action::ReplaceNode);
    assert_eq!(rejected.iter().map(|it| it.outcome).collect::<Vec<_>>(), [Outcome::Rejected]);

    cluster.add();
    cluster.wait("its replicas are placed", |cluster| {
        cluster
            .decisions(Action::ReplaceNode)
            .iter()
            .any(|it| it.outcome == Outcome::Verified && it.target == "c")
    });
    cluster.settle();
    cluster.crash(0);
    assert_eq!(cluster.cached(3, 100), 100);

    // The retired node may come back, and is then a new member.
    cluster.restart(0);
    cluster.restart(2);
    cluster.wait("all run", |cluster| cluster.running().len() == 4);
    cluster.settle();
    assert_eq!(cluster.cached(2, 100), 100);
}
