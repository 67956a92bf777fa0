//! The architect, acting on a running cluster.

mod distribution;
mod local;
mod memory;
mod nodes;
mod pools;

use tokio::time::{Instant, sleep};

use super::*;
use crate::{
    architect::{Action, Decision, Outcome},
    sim::{
        scenario::{Span, Topology},
        spend,
        world::World,
    },
};

/// The time that each node has spent on rooms.
type Work = Arc<Mutex<BTreeMap<NodeName, Duration>>>;

struct Room {
    node: NodeName,
    moves: u64,
    work: Work,
}

/// Computes for so long, and replies with the room's count of moves.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Play(Duration);

impl AsyncActor for Room {}

impl AsyncHandler<Play> for Room {
    async fn handle(&mut self, Play(cost): Play, _: &mut Ctx<Self>) -> u64 {
        spend(cost);
        *self.work.lock().entry(self.node.clone()).or_default() += cost;
        self.moves += 1;
        self.moves
    }
}

impl HandOver for Room {
    type State = u64;

    fn hand_over(&mut self) -> Option<u64> {
        Some(self.moves)
    }

    fn take_over(&mut self, moves: u64) {
        self.moves = moves;
    }
}

fn room(node: &Node, key: &str) -> Address<Async<Room>> {
    node.sharded(key)
}

/// A settled cluster with rooms, 12 shards and links of 10 ms, which are cheap to simulate.
fn theatre(
    seed: u64,
    topology: Topology,
    build: impl Fn(Builder) -> Builder + 'static,
) -> (Cluster, Work) {
    let work = Work::default();
    let nodes = topology.nodes;
    let shared = work.clone();
    let application = move |mut config: Config| {
        config.cluster.shards = 12;
        let work = shared.clone();
        let rooms = ShardedSpec::new(Protocol::new("room").message::<Play>("play"), move |it| {
            Async::new(Room { node: it.node().clone(), moves: 0, work: work.clone() })
        });
        build(Node::builder(config).sharded(rooms.hand_over()))
    };
    let topology = Topology { round_trip: Span(millis(10)), ..topology };
    let mut cluster = Cluster { world: World::new(seed, topology, Config::default(), application) };
    (0..nodes).for_each(|_| _ = cluster.add());
    cluster.settle();
    (cluster, work)
}

fn theatre_of(seed: u64, nodes: usize, adjust: fn(&mut Config)) -> (Cluster, Work) {
    theatre(seed, Topology { nodes, ..Topology::default() }, move |mut builder| {
        adjust(&mut builder.config);
        builder
    })
}

impl Cluster {
    fn decisions(&mut self, action: Action) -> Vec<Decision> {
        let mut all = self.on(self.running()[0], async |node| node.decisions().await);
        all.retain(|decision| decision.action == action);
        all
    }

    fn story(&mut self) -> String {
        let all = self.on(self.running()[0], async |node| node.decisions().await);
        all.iter()
            .map(|it| format!("\n{} {} {}: {it}", it.time_ms % 1_000_000, it.node, it.outcome))
            .collect()
    }

    /// Waits up to `seconds` for such a decision.
    #[track_caller]
    fn decides(&mut self, seconds: u64, action: Action, outcome: Outcome) -> Decision {
        for _ in 0..=seconds {
            if let Some(found) = self.decisions(action).into_iter().find(|it| it.outcome == outcome)
            {
                return found;
            }
            self.run_for(secs(1));
        }
        panic!("no {action} was {outcome} in {seconds} s: {}", self.story());
    }

    /// Makes calls at random moments, whether or not earlier ones have ended, for as long as the
    /// result is kept. Each gets a random number from 0 to 1.
    fn load(&mut self, from: usize, rate: f64, call: impl AsyncFn(Node, f64) + 'static) -> Arc<()> {
        let kept = Arc::new(());
        let call = std::rc::Rc::new(call);
        let mut random = self.rng().fork();
        let wanted = Arc::downgrade(&kept);
        self.spawn(from, async move |node| {
            let mut due = Instant::now();
            while wanted.strong_count() > 0 {
                let node = node.clone();
                let call = call.clone();
                let drawn = random.f64();
                tokio::task::spawn_local(async move { call(node, drawn).await });
                due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / rate);
                tokio::time::sleep_until(due).await;
            }
        });
        kept
    }

    /// Keys of different shards, all led by `leader`.
    fn keys_on(&mut self, leader: usize) -> Vec<String> {
        let shards = self.status(0).shards;
        self.on(0, async move |node| {
            let keys =
                (0..500).map(|key| key.to_string()).map(|key| (node.shard_of(&key).unwrap(), key));
            let led = keys.filter(|(shard, _)| shards[shard.index()].leader == Some(name(leader)));
            led.collect::<BTreeMap<_, _>>().into_values().collect()
        })
    }
}
