//! Leads and read replicas under the architect of the control shard's leader.

use super::*;
use crate::entity::{Command, Durable, Effects, State};

fn one_scheduler(config: &mut Config) {
    config.actors.schedulers = 1;
}

/// The busiest node's work over the mean, in the next `seconds`.
fn excess(cluster: &mut Cluster, work: &Work, seconds: u64) -> f64 {
    work.lock().clear();
    cluster.run_for(secs(seconds));
    let work: Vec<_> = work.lock().values().copied().collect();
    work.iter().max().unwrap().div_duration_f64(work.iter().sum()) * cluster.running().len() as f64
}

#[test]
fn with_skewed_keys_the_busiest_node_ends_within_1_25_times_the_mean_and_moves_stop() {
    let (mut cluster, work) = theatre_of(1, 3, one_scheduler);
    // Zipf's law over the shards, with the hottest on one node.
    let mut keys = [0, 1, 2].map(|node| cluster.keys_on(node));
    keys.sort_by_key(|keys| std::cmp::Reverse(keys.len()));
    let keys = keys.concat();
    let weights: Vec<_> = (1..=keys.len()).map(|rank| (rank as f64).powf(-0.8)).collect();
    let _load = cluster.load(2, 130.0, async move |node, drawn| {
        let mut left = drawn * weights.iter().sum::<f64>();
        let rank = weights.iter().position(|weight| (left -= weight, left <= 0.0).1).unwrap_or(0);
        assert!(room(&node, &keys[rank]).ask(Play(millis(10))).await.is_ok());
    });
    let before = excess(&mut cluster, &work, 5);
    cluster.run_for(secs(60));
    let moves = |cluster: &mut Cluster| {
        cluster
            .decisions(Action::MoveLead)
            .iter()
            .filter(|it| it.outcome != Outcome::Rejected)
            .count()
    };
    let made = moves(&mut cluster);
    let after = excess(&mut cluster, &work, 60);
    println!("the busiest node had {before:.2} times the mean, and after {made} moves {after:.2}");
    assert!(before > 1.6 && after <= 1.25 && moves(&mut cluster) == made, "{}", cluster.story());
}

#[test]
fn one_key_too_hot_to_split_is_named_and_not_chased() {
    let (mut cluster, _) = theatre_of(2, 3, one_scheduler);
    let leader = cluster.leader_of("star");
    let _load = cluster
        .load(0, 45.0, async |node, _| drop(room(&node, "star").ask(Play(millis(20))).await));
    assert_eq!(cluster.decides(20, Action::NameHotKey, Outcome::Recommended).target, "room/star");
    cluster.run_for(secs(40));
    let moves = cluster.decisions(Action::MoveLead);
    assert!(moves.len() == 1 && moves[0].outcome == Outcome::Rejected, "{}", cluster.story());
    assert_eq!(cluster.leader_of("star"), leader);
}

#[test]
fn wedged_node_the_stall_is_reported_and_its_shards_move_and_come_back() {
    let (mut cluster, _) = theatre_of(3, 3, |_| {});
    let control = (0..3).find(|&node| {
        cluster.on(node, async |node| node.shards().serving(ShardId::CONTROL).is_some())
    });
    // The hardest case: it is the node whose architect decides.
    let wedged = control.unwrap();
    let began = cluster.now();
    let keys = cluster.keys_on(wedged);
    let other = (wedged + 1) % 3;
    let ask_all = |cluster: &mut Cluster, cost, keys: &[String]| {
        let keys = keys.to_vec();
        cluster.on(other, async move |node| {
            let asks = keys.iter().map(|key| room(&node, key).ask_within(Play(cost), secs(1)));
            futures_util::future::join_all(asks).await.iter().filter(|it| it.is_ok()).count()
        })
    };
    assert_eq!(ask_all(&mut cluster, secs(0), &keys), keys.len());
    ask_all(&mut cluster, secs(40), &keys[..2]);
    assert_eq!(ask_all(&mut cluster, secs(0), &keys), 0);

    assert_eq!(cluster.decides(15, Action::NameStall, Outcome::Recommended).node, name(wedged));
    assert_eq!(
        cluster.decides(10, Action::EvacuateNode, Outcome::Verified).target,
        name(wedged).as_str()
    );
    assert_eq!((cluster.leads(wedged), ask_all(&mut cluster, secs(0), &keys)), (0, keys.len()));
    assert!(cluster.now() - began < secs(20), "{:?}", cluster.now() - began);

    cluster.decides(60, Action::ReadmitNode, Outcome::Verified);
    cluster.settle();
    assert_eq!(cluster.keys_on(wedged), keys);
}

#[test]
fn leads_stay_in_the_preferred_region_while_it_lives() {
    let topology = Topology { nodes: 3, regions: 3, ..Topology::default() };
    let (mut cluster, _) = theatre(4, topology, |mut builder| {
        builder.config.architect.preferred_region = Some("r2".into());
        builder
    });
    cluster.decides(20, Action::PreferRegion, Outcome::Verified);
    assert_eq!(cluster.leads(1), 12);
    cluster.crash(1);
    cluster.wait("others lead", |cluster| cluster.leads(0) + cluster.leads(2) == 12);
    cluster.restart(1);
    cluster.wait("the leads are back", |cluster| cluster.leads(1) == 12);
}

#[derive(Default, Serialize, Deserialize)]
struct Price(u64);

impl State for Price {}

impl Command<Add> for Price {
    fn handle(&mut self, Add(amount): Add, _: &mut Effects<Durable<Self>>) -> u64 {
        self.0 += amount;
        self.0
    }
}

#[test]
fn a_node_that_reads_a_shard_much_gets_a_replica_for_as_long_as_it_does() {
    let (mut cluster, _) =
        theatre(5, Topology { nodes: 4, ..Topology::default() }, |mut builder| {
            builder.config.architect.hot_reads = 20;
            builder.config.architect.return_after = secs(5);
            builder.entity(Durable::<Price>::named("price").command::<Add>("add"))
        });
    let shard = cluster.shard_of("tea");
    let leader = cluster.leader_of("tea");
    let voters = cluster.status(0).shards[shard.index()].replicas.clone();
    let reader = (0..4).find(|&node| !voters.contains(&name(node))).unwrap();
    let read = async |node: Node| {
        let sent = Instant::now();
        let price = node.sharded::<Durable<Price>>("tea").nearby(secs(1));
        assert_eq!(price.ask(Add(0)).await.unwrap(), 3);
        sent.elapsed()
    };
    cluster.on(0, async |node| node.sharded::<Durable<Price>>("tea").ask(Add(3)).await.unwrap());
    cluster.run_for(secs(2));
    assert!(cluster.on(reader, read) >= millis(10));

    let load = cluster.load(reader, 50.0, async move |node, _| _ = read(node).await);
    cluster.decides(20, Action::AddReadReplica, Outcome::Verified);
    assert!(cluster.on(reader, read) < millis(2));
    let shape =
        |cluster: &mut Cluster, on| cluster.on(on, async move |node| node.shards().shape(shard));
    assert_eq!(shape(&mut cluster, leader), Some((3, 0, 4)));

    drop(load);
    cluster.decides(20, Action::RemoveReadReplica, Outcome::Verified);
    cluster.wait("its copy is gone", |cluster| shape(cluster, reader).is_none());
    assert_eq!(shape(&mut cluster, leader), Some((3, 0, 3)));
}

#[test]
fn a_node_with_too_many_actors_gives_shards_away() {
    let (mut cluster, _) = theatre_of(6, 3, |config| config.architect.actors = 200);
    let shards = cluster.status(0).shards;
    cluster.on(0, async move |node| {
        let is_here =
            |key: &String| shards[node.shard_of(key).unwrap().index()].leader == Some(name(0));
        for key in (0..).map(|key| key.to_string()).filter(is_here).take(300) {
            assert!(room(&node, &key).ask(Play(secs(0))).await.is_ok());
        }
    });
    cluster.wait("no node has too many", |cluster| {
        cluster.status(0).nodes.iter().all(|it| it.actors <= 202)
    });
    cluster.decides(10, Action::MoveLead, Outcome::Verified);
    assert!(cluster.status(0).total_actors >= 300);
}
