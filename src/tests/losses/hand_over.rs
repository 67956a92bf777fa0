//! The state of sharded actors in planned moves.

use bytes::Bytes;

use super::*;

const MIB: usize = 1024 * 1024;

#[derive(Default)]
struct Canvas(Bytes);

/// Gives it so many bytes, unless that is 0. The reply is a hash of those that it has.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Paint(usize);

impl AsyncActor for Canvas {}

impl AsyncHandler<Paint> for Canvas {
    async fn handle(&mut self, Paint(bytes): Paint, _: &mut Ctx<Self>) -> u64 {
        if bytes > 0 {
            let mut pixels = vec![0; bytes];
            fastrand::Rng::with_seed(bytes as u64).fill(&mut pixels);
            self.0 = pixels.into();
        }
        xxhash_rust::xxh3::xxh3_64(&self.0)
    }
}

impl HandOver for Canvas {
    type State = Bytes;

    fn hand_over(&mut self) -> Option<Bytes> {
        Some(std::mem::take(&mut self.0))
    }

    fn take_over(&mut self, pixels: Bytes) {
        self.0 = pixels;
    }
}

/// Three nodes and one shard.
fn start(seed: u64) -> Cluster {
    let application = application(&Witness::default(), |config| config.cluster.shards = 1);
    Cluster::new(seed, 3, move |config| {
        let protocol = Protocol::new("canvas").message::<Paint>("paint");
        let canvases = ShardedSpec::new(protocol, |_| Async::new(Canvas::default()));
        application(config).sharded(canvases.hand_over().passivate_after(None))
    })
}

fn paint(cluster: &mut Cluster, key: &'static str, bytes: usize) -> u64 {
    cluster.on(cluster.running()[0], async move |node| {
        node.sharded::<Async<Canvas>>(key).ask_within(Paint(bytes), secs(60)).await.unwrap()
    })
}

/// By `via`'s own count.
fn lost_states(cluster: &mut Cluster, via: usize) -> serde_json::Value {
    let nodes = cluster.status(via).nodes;
    let own = nodes.iter().find(|it| it.name == name(via)).unwrap();
    serde_json::to_value(own).unwrap()["lost_states"].take()
}

#[test]
fn a_state_larger_than_a_log_entry_outlives_a_move_and_a_restart() {
    let mut cluster = start(1);
    let keys = [("a", 9 * MIB), ("ab", 10), ("b", 2 * MIB - 5)];
    let painted = keys.map(|(key, bytes)| paint(&mut cluster, key, bytes));
    let next = (cluster.leader_of("a") + 1) % 3;
    cluster.pin("a", next);
    cluster.settle();
    assert_eq!(keys.map(|(key, _)| paint(&mut cluster, key, 0)), painted);
    cluster.shutdown(next);
    assert_eq!(keys.map(|(key, _)| paint(&mut cluster, key, 0)), painted);
}

#[test]
fn a_move_whose_states_cannot_be_written_in_time_is_put_off_and_loses_none() {
    let mut cluster = start(2);
    let keys = [("a", 12 * MIB), ("b", 10)];
    let painted = keys.map(|(key, bytes)| paint(&mut cluster, key, bytes));
    let leader = cluster.leader_of("a");
    let next = (leader + 1) % 3;
    (0..3).for_each(|node| cluster.disk(node).set_sync_latency(millis(1500)));
    cluster.pin("a", next);
    cluster.run_for(secs(20));
    (0..3).for_each(|node| cluster.disk(node).set_sync_latency(millis(1)));
    assert_eq!(keys.map(|(key, _)| paint(&mut cluster, key, 0)), painted);
    assert_eq!(cluster.leader_of("a"), leader);
    cluster.settle();
    assert_eq!(cluster.leader_of("a"), next);
    assert_eq!(keys.map(|(key, _)| paint(&mut cluster, key, 0)), painted);
    assert_eq!(lost_states(&mut cluster, next), 0);
}

#[test]
fn the_state_of_an_actor_that_does_not_stop_in_time_is_counted_by_the_successor() {
    let mut cluster = start(3);
    let leader = cluster.leader_of("k");
    cluster.on(leader, async |node| {
        tally(&node, "fine").ask(Add(1)).await.unwrap();
        tally(&node, "k").tell(Misbehave::Sleep(secs(999))).await.unwrap();
    });
    cluster.run_for(millis(100));
    cluster.shutdown(leader);
    let next = cluster.leader_of("k");
    assert_eq!(cluster.on(next, async |node| tally(&node, "fine").ask(Add(1)).await.unwrap()), 2);
    assert_eq!(lost_states(&mut cluster, next), 1);
    #[cfg(feature = "http")]
    {
        let metrics = cluster.request(next, "GET /metrics", None, "").into_body();
        assert!(metrics.contains("greenroom_lost_states_total{type=\"tally\"} 1\n"), "{metrics}");
    }
}

#[test]
fn the_states_that_end_with_a_lease_are_counted() {
    let mut cluster = start(4);
    for key in ["a", "b"] {
        paint(&mut cluster, key, 10);
    }
    let leader = cluster.leader_of("a");
    cluster.isolate(leader);
    cluster.run_for(secs(3));
    cluster.heal();
    cluster.settle();
    assert_eq!(lost_states(&mut cluster, leader), 2);
}

fn lost_in_all(cluster: &mut Cluster) -> u64 {
    (0..3).map(|node| lost_states(cluster, node).as_u64().unwrap()).sum()
}

#[test]
fn states_outlive_a_move_during_which_nothing_commits() {
    let mut cluster = start(5);
    let painted = paint(&mut cluster, "a", 10);
    let leader = cluster.leader_of("a");
    let followers = [1, 2].map(|step| (leader + step) % 3);
    // It keeps the hand-over from writing until the disks have stalled.
    cluster
        .on(leader, async |node| tally(&node, "k").tell(Misbehave::Sleep(secs(2))).await.unwrap());
    cluster.pin("a", followers[0]);
    cluster.run_for(secs(1));
    followers.iter().for_each(|&node| cluster.disk(node).set_hung(true));
    cluster.run_for(secs(14));
    followers.iter().for_each(|&node| cluster.disk(node).set_hung(false));
    assert_eq!(paint(&mut cluster, "a", 0), painted);
    cluster.run_for(secs(70));
    assert_eq!((paint(&mut cluster, "a", 0), lost_in_all(&mut cluster)), (painted, 0));
}

#[test]
fn whenever_the_successor_is_cut_off_a_state_is_kept_or_counted() {
    let mut cluster = start(6);
    (0..3).for_each(|node| cluster.disk(node).set_sync_latency(millis(40)));
    for round in 0..50 {
        let painted = paint(&mut cluster, "a", 10 + round as usize);
        let lost = lost_in_all(&mut cluster);
        let next = (cluster.leader_of("a") + 1) % 3;
        cluster.pin("a", next);
        cluster.run_for(millis(25 * round));
        cluster.isolate(next);
        cluster.run_for(secs(3));
        cluster.heal();
        cluster.settle();
        let is_kept = paint(&mut cluster, "a", 0) == painted;
        assert!(is_kept || lost_in_all(&mut cluster) > lost, "round {round}");
        cluster.run_for(secs(1));
    }
}
