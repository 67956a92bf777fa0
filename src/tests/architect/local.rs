//! Schedulers, memory and mailboxes under a node's architect.

use super::*;
use crate::actor::{Spec, report_buffer, report_state};

fn utilisations(cluster: &mut Cluster) -> Vec<f64> {
    let schedulers = cluster.on(0, async |node| node.actors().status().schedulers);
    schedulers.iter().filter(|it| !it.is_removed).map(|it| it.utilisation).collect()
}

/// Plays in the rooms `keys` at random, and counts the moves.
fn play(
    cluster: &mut Cluster,
    keys: &'static [&str],
    rate: f64,
    moves: &Arc<Mutex<u64>>,
) -> Arc<()> {
    let moves = moves.clone();
    cluster.load(0, rate, async move |node, drawn| {
        let key = keys[(drawn * keys.len() as f64) as usize];
        assert!(room(&node, key).ask_within(Play(millis(10)), secs(60)).await.is_ok());
        *moves.lock() += 1;
    })
}

fn moves_kept(cluster: &mut Cluster, keys: &'static [&str]) -> u64 {
    let count = |&key| {
        cluster.on(0, async move |node| room(&node, key).ask(Play(secs(0))).await.ok().unwrap() - 1)
    };
    keys.iter().map(count).sum()
}

#[test]
fn schedulers_are_added_for_busy_actors_and_removed_after_and_no_state_is_lost() {
    const KEYS: &[&str] = &["a", "b", "c", "d", "e", "f"];
    let (mut cluster, _) = theatre_of(1, 1, |config| {
        config.actors.schedulers = 1;
        config.actors.schedulers_max = 2;
        config.architect.sustain = secs(8);
    });
    let moves = Arc::default();
    let load = play(&mut cluster, KEYS, 110.0, &moves);
    cluster.decides(20, Action::AddSchedulers, Outcome::Verified);
    let now = utilisations(&mut cluster);
    assert!(now.len() == 2 && now.iter().all(|&it| it > 0.2), "{now:?} {}", cluster.story());

    drop(load);
    let load = play(&mut cluster, KEYS, 5.0, &moves);
    cluster.decides(30, Action::RemoveSchedulers, Outcome::Verified);
    cluster.run_for(secs(10));
    drop(load);
    cluster.run_for(secs(2));
    let schedulers = cluster.on(0, async |node| node.actors().status().schedulers);
    assert!(schedulers[1].is_removed && schedulers[1].actors == 0, "{schedulers:?}");
    assert_eq!(moves_kept(&mut cluster, KEYS), *moves.lock());
}

#[test]
fn busy_actors_that_share_a_scheduler_are_spread() {
    const BUSY: &[&str] = &["a", "c", "e", "g"];
    let (mut cluster, _) = theatre_of(2, 1, |_| {});
    // New actors go to the two schedulers in turn.
    moves_kept(&mut cluster, &["a", "b", "c", "d", "e", "f", "g"]);
    let moves = Arc::new(Mutex::new(4));
    let load = play(&mut cluster, BUSY, 80.0, &moves);
    let decision = cluster.decides(20, Action::RebalanceActors, Outcome::Verified);
    assert!(
        decision.evidence["variation"] > 0.9 && decision.observed["variation"] < 0.3,
        "{decision:?}"
    );
    drop(load);
    cluster.run_for(secs(2));
    assert_eq!(moves_kept(&mut cluster, BUSY), *moves.lock());
}

#[test]
fn short_memory_is_freed_step_by_step_and_no_further_than_needed() {
    let (mut cluster, _) = theatre_of(3, 1, |config| {
        config.architect.memory_limit = 10 << 20;
        config.architect.move_after = secs(1);
        config.cache.memory_limit = 16 << 20;
    });
    cluster.on(0, async |node| {
        for key in 0..500 {
            assert!(room(&node, &key.to_string()).ask(Play(secs(0))).await.is_ok());
        }
    });
    cluster.run_for(secs(32));
    let fill = |cluster: &mut Cluster, keys: std::ops::Range<u32>| {
        let mut random = cluster.rng().fork();
        cluster.on(0, async move |node| {
            for key in keys {
                // Nearly all of it is noise, which does not compress.
                let mut value = vec![0; 32 * 1024];
                random.fill(&mut value[..26 * 1024]);
                node.cache().set(&key.to_string(), value, None).await.unwrap();
            }
        });
    };
    // To 83 % at first, since from 85 % on idle actors go without a decision.
    fill(&mut cluster, 0..240);
    cluster.decides(30, Action::PassivateActors, Outcome::Verified);
    assert_eq!(cluster.on(0, async |node| node.layers().entities.dropped_states()), 500);
    fill(&mut cluster, 240..350);
    let steps = [Action::PassivateActors, Action::CompressCache, Action::EvictCache];
    let ids = steps.map(|action| cluster.decides(30, action, Outcome::Verified).id);
    let (actors, cached) =
        cluster.on(0, async |node| (node.actors().status().actors, node.cache().status().bytes));
    assert!(
        ids.is_sorted() && actors < 50 && (5 << 20..8 << 20).contains(&cached),
        "{actors} {cached} {}",
        cluster.story()
    );

    cluster.run_for(secs(20));
    assert!(cluster.decisions(Action::AddNode).is_empty(), "{}", cluster.story());
}

/// Takes 20 ms for a message, and forgets none.
struct Hoarder(usize);

impl AsyncActor for Hoarder {}

impl AsyncHandler<Add> for Hoarder {
    async fn handle(&mut self, _: Add, _: &mut Ctx<Self>) -> u64 {
        sleep(millis(20)).await;
        self.0 += 16 * 1024;
        report_state(self.0);
        report_buffer("history", self.0);
        0
    }
}

#[test]
fn a_deep_mailbox_a_large_state_and_a_growing_buffer_are_named() {
    let (mut cluster, _) = theatre_of(4, 1, |config| config.architect.sustain = secs(20));
    cluster.on(0, async |node| {
        let hoarder = Spec::new("hoarder", || Async::new(Hoarder(0))).mailbox(50_000);
        let hoarder = node.actors().spawn(hoarder).await.unwrap();
        (0..12_000).for_each(|number| hoarder.try_tell(Add(number)).unwrap());
    });
    let named = cluster.decides(10, Action::NameMailbox, Outcome::Recommended);
    assert!(
        named.target == "hoarder" && named.summary.contains("100 % greenroom::tests::Add"),
        "{named}"
    );
    assert!((19.0..23.0).contains(&named.evidence["handler_ms"]), "{named}");
    cluster.run_for(secs(25));
    let advised: Vec<_> =
        cluster.decisions(Action::AdviseMemory).into_iter().map(|it| it.target).collect();
    assert_eq!(advised, ["hoarder", "hoarder history"]);

    cluster.on(0, async |node| node.actors().lookup::<Async<Hoarder>>("hoarder").unwrap().stop());
    cluster.run_for(secs(20));
    assert!(
        cluster
            .on(0, async |node| node.decisions().await)
            .iter()
            .all(|it| !it.is_current || it.action == Action::AddNode)
    );
}
