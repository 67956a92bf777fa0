//! Starting, and what seeds have to say about it.

use std::io;

use async_trait::async_trait;

use super::*;
use crate::{
    env::{Env, Moment},
    sim::Alteration,
};

#[test]
fn silent_seeds_delay_the_start_by_a_second_and_are_listed_until_they_answer() {
    let mut world = World::new(1);
    world.start(plan("b", 2, &[]));
    world.start(plan("a", 1, &[1, 2, 3]));
    world.start(plan("c", 3, &[]));
    world.sim.delay(machine(1), machine(2), ms(1_100));
    world.crash(3);
    assert!(world.until_started(1) < ms(1_100));
    let seeds = world.view(1).seeds.clone();
    let seed = at(1).to_string();
    let nodes = vec![name("a")];
    assert_eq!(
        seeds[0],
        Seed { seed, nodes, clusters: [].into(), silent: None, listing: SeedStability::Fixed }
    );
    assert!(seeds[1..].iter().all(|seed| seed.silent.is_some() && seed.nodes.is_empty()));

    world.sim.mend(machine(1), machine(2));
    world.start(plan("c", 3, &[]));
    let answered = |world: &World| world.view(1).seeds.iter().all(|seed| seed.silent.is_none());
    assert!(world.until("all seeds have answered", answered) < ms(1_500));
    world.until_all_live(&[1, 2, 3]);
    world.crash(3);
    world.until("the dead seed is silent again", |world| world.view(1).seeds[2].silent.is_some());
}

#[test]
fn a_seed_of_another_cluster_stops_the_start_unless_another_seed_accepts() {
    let mut world = World::new(2);
    world.start(plan("a", 1, &[]).cluster(1));
    world.start(plan("b", 2, &[]).cluster(2));
    let mut bank = plan("x", 3, &[1, 3]);
    bank.identity.cluster_name = "bank".into();
    world.start(bank);
    world.start(plan("y", 4, &[1, 4]).cluster(2));
    world.start(plan("z", 5, &[1, 2]).cluster(2));
    let causes = [(3, r#"named "bank", the listener's "shop""#), (4, "id 0000000000000002")];
    for (host, cause) in causes {
        let error = world.until_error(host).0.to_string();
        assert!(error.contains(cause) && error.contains("10.0.0.1:7100"), "{error}");
    }
    world.until_all_live(&[2, 5]);
    assert!(world.view(5).seeds[0].silent.as_ref().unwrap().contains("another cluster"));
    assert_eq!(world.view(1).members.len(), 1);
}

#[test]
fn a_udp_port_in_use_is_named() {
    let mut world = World::new(3);
    world.start(plan("a", 1, &[]));
    world.until_started(1);
    let error = world.on(1, async |first| {
        let config = Config {
            seeds: Vec::new(),
            listen: at(1),
            zone: None,
            region: None,
            capabilities: [].into(),
            values: [].into(),
            gossip_interval: ms(250),
        };
        let env = Arc::new(SimEnv::new(0));
        let transport = first.shared.transport.clone();
        Membership::start(env, transport, config).await.err().unwrap()
    });
    assert!(error.to_string().starts_with("cannot listen for gossip on 10.0.0.1:7100 (UDP)"));
}

#[test]
fn a_name_is_resolved_again_until_all_its_addresses_of_our_family_have_answered() {
    let mut world = World::new(4);
    world.start(plan("b", 2, &[]));
    world.start(plan("c", 3, &[]));
    let env = |seed| SlowDns.over(SimEnv::new(seed));
    world.start(Plan { seeds: vec!["shop.test:7100".into()], env, ..plan("a", 1, &[]) });
    assert!(world.until_started(1) < ms(1_100));
    let silent = |world: &World| world.view(1).seeds[0].silent.clone().unwrap_or_default();
    world.until("the timeout is reported", |world| silent(world).contains("cannot resolve"));
    world.until_all_live(&[1, 2]);
    assert_eq!((silent(&world), &world.view(1).seeds[0].nodes), (String::new(), &vec![name("b")]));
    world.until_all_live(&[1, 2, 3]);
    assert_eq!(world.view(1).seeds[0].nodes, [name("b"), name("c")]);
}

#[test]
fn a_resolver_that_always_takes_five_seconds_is_waited_for() {
    let mut world = World::with_tick(5, ms(10));
    world.start(plan("b", 2, &[]));
    let env = |seed| SlowDns.over(SimEnv::new(seed));
    world.start(Plan { seeds: vec!["far.test:7100".into()], env, ..plan("a", 1, &[]) });
    world.until_all_live(&[1, 2]);
}

/// Its resolver takes five seconds for `far.test`. For other names it hangs at first, then knows
/// host 2, and later host 3 too.
struct SlowDns;

#[async_trait]
impl Alteration for SlowDns {
    async fn resolve(&self, base: &dyn Env, seed: &str) -> io::Result<Vec<SocketAddr>> {
        if seed.starts_with("far.test") {
            tokio::time::sleep(secs(5)).await;
            return Ok(vec![at(2)]);
        }
        match base.now().since(Moment::default()).as_secs() {
            0..3 => pending().await,
            3..8 => Ok(vec![at(2), "[::1]:7100".parse().unwrap()]),
            _ => Ok(vec![at(2), at(3)]),
        }
    }
}
