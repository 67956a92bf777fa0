//! Floods of new activations under a memory limit. A simulated process is as large as its cache and
//! what its actors report, plus 1,500 bytes for each activation.

use futures_util::future::join_all;

use super::*;
use crate::{
    actor::{CallError, Reason},
    entity::{Command, Durable, Effects, State},
};

/// For about 1,400 activations.
const LIMIT: u64 = 2 << 20;

#[derive(Default, Serialize, Deserialize)]
struct Jar(u64);

impl State for Jar {}

impl Command<Add> for Jar {
    fn handle(&mut self, Add(coins): Add, _: &mut Effects<Durable<Self>>) -> u64 {
        self.0 += coins;
        self.0
    }
}

/// Puts a coin into each of so many other jars.
#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
struct Scatter(u64);

impl Command<Scatter> for Jar {
    fn handle(&mut self, Scatter(jars): Scatter, effects: &mut Effects<Durable<Self>>) {
        (0..jars).for_each(|jar| effects.send::<Durable<Self>, _>(&jar.to_string(), Add(1)));
    }
}

fn jar(node: &Node, key: &str) -> Address<Durable<Jar>> {
    node.sharded(key)
}

fn limited(seed: u64, adjust: fn(&mut Config)) -> (Cluster, Witness) {
    let witness = Witness::default();
    let tallies = application(&witness, adjust);
    let cluster = Cluster::new(seed, 1, move |mut config| {
        config.architect.memory_limit = LIMIT;
        let jars = Durable::<Jar>::named("jar").command::<Add>("add").command::<Scatter>("scatter");
        tallies(config).entity(jars)
    });
    (cluster, witness)
}

#[derive(Debug, Default)]
struct Flood {
    served: u64,
    refused: u64,
    most_actors: usize,
}

/// Calls 20 new keys every 100 ms, so that a shedder that keeps up need refuse none.
async fn flood(
    node: &Node,
    keys: std::ops::Range<u64>,
    call: impl AsyncFn(String) -> Result<u64, CallError<Add>>,
) -> Flood {
    let mut flood = Flood::default();
    for first in keys.step_by(20) {
        for answer in join_all((first..first + 20).map(|key| call(key.to_string()))).await {
            match answer {
                Ok(_) => flood.served += 1,
                Err(CallError::NotDelivered(_, Reason::MemoryFull)) => flood.refused += 1,
                Err(error) => panic!("{error}"),
            }
        }
        flood.most_actors = flood.most_actors.max(node.actors().status().actors);
        sleep(millis(100)).await;
    }
    flood
}

fn flood_tallies(cluster: &mut Cluster, keys: std::ops::Range<u64>) -> Flood {
    cluster.on(0, async |node| {
        flood(&node, keys, async |key| tally(&node, &key).ask(Add(1)).await).await
    })
}

/// The states dropped and the activations refused.
fn counted(cluster: &mut Cluster) -> (u64, u64) {
    let own = cluster.status(0).nodes.remove(0);
    (own.dropped_states, own.refused_activations)
}

fn stops(witness: &Witness) -> u64 {
    witness.0.lock().values().map(|record| record.stops).sum()
}

#[test]
fn a_flood_of_new_actors_is_refused_at_the_limit_and_then_replaces_the_idlest_which_are_counted() {
    let (mut cluster, witness) = limited(1, |_| {});
    let playing = cluster.load(0, 1.0, async |node, _| {
        assert!(tally(&node, "played").ask(Add(1)).await.is_ok());
    });
    let early = flood_tallies(&mut cluster, 0..4000);
    assert!(early.most_actors < 1400 && early.served > 1000, "{early:?}");
    assert_eq!(counted(&mut cluster), (0, early.refused), "none has had a quarter of its time");
    let attention = format!("node {} is at its memory limit, and refuses new activations", name(0));
    assert_eq!(cluster.status(0).attention, [attention]);

    let later = flood_tallies(&mut cluster, 4000..8000);
    assert!(later.most_actors < 1400 && later.served > 1000, "{later:?}");
    drop(playing);
    cluster.run_for(secs(11));
    assert_eq!(counted(&mut cluster), (stops(&witness), early.refused + later.refused));
    assert_eq!((witness.of("0").stops, witness.of("played").activations), (1, 1));
    assert_eq!(cluster.status(0).attention, [""; 0]);
    #[cfg(feature = "http")]
    {
        let (dropped, refused) = counted(&mut cluster);
        let metrics = cluster.request(0, "GET /metrics", None, "").into_body();
        for (name, count) in [("dropped_states", dropped), ("refused_activations", refused)] {
            let line = format!("greenroom_{name}_total{{type=\"tally\"}} {count}\n");
            assert!(metrics.contains(&line), "{metrics}");
        }
    }
}

#[test]
fn durable_entities_make_room_as_fast_as_new_ones_come_and_lose_nothing() {
    let (mut cluster, _) = limited(2, |config| config.architect.mode = crate::architect::Mode::Off);
    for round in 1..=2 {
        let flood = cluster.on(0, async move |node| {
            let add = async |key: String| {
                jar(&node, &key).ask(Add(1)).await.inspect(|coins| assert_eq!(*coins, round))
            };
            flood(&node, 0..2400, add).await
        });
        assert!(flood.most_actors < 1400 && flood.refused == 0, "{flood:?}");
    }
    assert_eq!(counted(&mut cluster), (0, 0));
}

#[test]
fn a_node_that_refuses_one_type_still_serves_other_types_and_delivers_durable_messages() {
    let (mut cluster, witness) = limited(3, |config| {
        config.architect.off = vec![Action::PassivateActors];
    });
    assert!(flood_tallies(&mut cluster, 0..2000).refused > 500);
    cluster.run_for(secs(40));
    cluster.on(0, async |node| {
        let refused = tally(&node, "new").ask(Add(1)).await;
        assert!(matches!(refused, Err(CallError::NotDelivered(_, Reason::MemoryFull))));
        assert_eq!(tally(&node, "0").ask(Add(1)).await.ok(), Some(2));
        assert!(jar(&node, "rich").ask(Scatter(500)).await.is_ok());
        sleep(secs(2)).await;
        let coins = async |key: String| {
            jar(&node, &key).ask(Add(0)).await.inspect(|coins| assert_eq!(*coins, 1))
        };
        assert_eq!(flood(&node, 0..500, coins).await.served, 500);
    });
    assert_eq!(stops(&witness), 0, "the operator has forbidden that");
}

#[test]
fn a_burst_that_arrives_before_any_of_it_has_started_is_held_to_the_limit() {
    let (mut cluster, _) = limited(4, |_| {});
    let (served, actors) = cluster.on(0, async |node| {
        let calls = (0..3000).map(|key| tally(&node, &key.to_string()).ask(Add(1)));
        let refusals = join_all(calls).await.into_iter().filter_map(Result::err);
        let refused = refusals.inspect(|it| assert_eq!(*it.reason(), Reason::MemoryFull)).count();
        sleep(millis(10)).await;
        (3000 - refused, node.actors().status().actors)
    });
    assert!(served > 1000 && actors < 1400, "{served} {actors}");
}

#[test]
fn a_node_whose_cache_takes_it_past_the_limit_starts_a_bounded_number_of_actors() {
    let (mut cluster, witness) = limited(5, |config| {
        config.architect.off = vec![Action::CompressCache, Action::EvictCache];
    });
    cluster.on(0, async |node| {
        for key in 0..100 {
            node.cache().set(&key.to_string(), vec![7; 32 * 1024], None).await.unwrap();
        }
    });
    cluster.run_for(secs(40));
    assert_eq!(flood_tallies(&mut cluster, 0..40).refused, 0);
    cluster.run_for(secs(60));
    assert_eq!(stops(&witness), 0);
    let flood = flood_tallies(&mut cluster, 40..1040);
    assert!(flood.most_actors < 200, "{flood:?}");
}

#[test]
fn a_flood_on_one_shard_does_not_put_off_the_passivation_of_its_idle_actors() {
    let witness = Witness::default();
    let shared = witness.clone();
    let mut cluster = Cluster::new(6, 1, move |mut config| {
        config.cluster.shards = 1;
        Node::builder(config).sharded(tallies(&shared).passivate_after(secs(1)))
    });
    cluster.on(0, async |node| {
        for first in (0..40_000).step_by(2000) {
            let calls =
                (first..first + 2000).map(|key: u32| tally(&node, &key.to_string()).ask(Read));
            assert!(join_all(calls).await.iter().all(Result::is_ok));
        }
    });
    cluster.run_for(secs(16));
    assert_eq!(stops(&witness), 40_000);
}
