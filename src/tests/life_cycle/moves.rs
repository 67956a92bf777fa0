//! A move is never stuck: whoever dies at whichever step, it is finished or undone.

use super::*;

const SHARD: ShardId = ShardId(0);

/// The steps that take a replica and the lead from the source to the target, each as the voters,
/// the former voters of a joint change, and all replicas, on the node that takes the step.
const STEPS: [(&str, Role, (usize, usize, usize)); 7] = [
    ("the learner is added", Role::Source, (3, 0, 4)),
    ("the learner has its snapshot", Role::Target, (3, 0, 4)),
    ("the learner gets its vote", Role::Source, (4, 3, 4)),
    ("the first joint change is over", Role::Source, (4, 0, 4)),
    ("the lead is being handed over", Role::Source, HANDING_OVER),
    ("the source loses its vote", Role::Target, (3, 4, 4)),
    ("the source is a learner", Role::Target, (3, 0, 4)),
];

const HANDING_OVER: (usize, usize, usize) = (0, 0, 0);

#[derive(Debug, Clone, Copy)]
enum Role {
    Source,
    Target,
    Bystander,
}

fn kill_at_each_step(victim: Role) {
    for (last, (step, ..)) in STEPS.into_iter().enumerate() {
        let mut cluster = Cluster::new(
            last as u64,
            4,
            plain(|config| {
                (config.cluster.shards, config.cluster.snapshot_rate) = (1, 4 * 1024 * 1024);
            }),
        );
        cluster.fatten(SHARD);
        let before = cluster.status(0).shards.remove(0);
        let source = number(before.leader.as_ref().unwrap());
        let target = (0..4).find(|&node| !before.replicas.contains(&name(node))).unwrap();
        let bystander = (0..4).find(|node| ![source, target].contains(node)).unwrap();
        let node = |role| [source, target, bystander][role as usize];

        // An ideal that lacks the source and prefers the target, whatever the ring says.
        cluster.wait("the move is ordered", |cluster| {
            (0..4).any(|node| {
                cluster.on(node, async move |node| {
                    let order = |roster: &mut crate::shard::Roster| {
                        roster.draining.insert(name(source), roster.members[&name(source)].store);
                        roster.pin(SHARD, Some(name(target)));
                    };
                    node.shards().amend(order).await.unwrap()
                })
            })
        });
        for (_, observer, shape) in STEPS.into_iter().take(last + 1) {
            cluster.on(node(observer), async move |node| {
                let is_reached = || match shape {
                    HANDING_OVER => node.shards().serving(SHARD).is_none(),
                    _ => node.shards().shape(SHARD) == Some(shape),
                };
                while !is_reached() {
                    tokio::time::sleep(millis(1)).await;
                }
            });
        }
        cluster.crash(node(victim));

        let killed = cluster.now();
        cluster.wait("the move is finished or undone", |cluster| {
            cluster.running().into_iter().any(|node| {
                cluster.on(node, async |node| {
                    let shards = node.shards();
                    shards.serving(SHARD).is_some() && shards.shape(SHARD) == Some((3, 0, 3))
                })
            })
        });
        let took = cluster.now() - killed;
        assert!(took < secs(5), "{victim:?} killed when {step}: {took:?}");
        let kept = cluster.under_lease(SHARD, async |lease| {
            lease.commit(put(b"after", "")).await.ok()?;
            lease.settled().await.ok()?;
            Some(lease.state().scan(TABLE, &[], usize::MAX).unwrap().len())
        });
        assert_eq!(kept, 7, "{victim:?} killed when {step}");
    }
}

#[test]
fn a_move_ends_although_its_source_dies_at_any_step() {
    kill_at_each_step(Role::Source);
}

#[test]
fn a_move_ends_although_its_target_dies_at_any_step() {
    kill_at_each_step(Role::Target);
}

#[test]
fn a_move_ends_although_a_bystander_dies_at_any_step() {
    kill_at_each_step(Role::Bystander);
}
