//! Joining, dying, leaving and coming back.

use super::*;

#[test]
fn a_node_joins_through_one_seed_within_two_rounds_and_never_as_a_suspect() {
    for seed in 0..5 {
        let mut world = World::of_three(seed);
        world.start(plan("d", 4, &[1]));
        let took = world.until("all see each other live", |world| {
            for host in 1..=4 {
                let view = world.view(host);
                assert!(view.members.values().all(|member| member.liveness == Liveness::Live));
            }
            world.all_live(&[1, 2, 3, 4])
        });
        assert!(took < ms(600), "{took:?}");
        let d = world.member(3, "d").unwrap();
        assert_eq!((d.store, d.zone.as_deref(), d.cluster), (StoreId(4), Some("zone of d"), None));
    }
}

#[test]
fn a_death_is_seen_in_under_two_seconds_and_nobody_else_is_suspected() {
    for seed in 0..10 {
        let mut world = World::of_three(seed);
        world.during(ms(seed * 730), |world| assert!(world.all_live(&[1, 2, 3])));
        let before = world.member(1, "c").unwrap().since;
        world.crash(3);
        let suspected = |world: &World| {
            [1, 2].map(|host| world.liveness(host, "c")) == [Some(Liveness::Suspect); 2]
        };
        let took = world.until("c is suspected", suspected);
        assert!(took < secs(2), "{took:?}");
        assert!(world.member(1, "c").unwrap().since > before);
        world.during(secs(3), |world| assert!(suspected(world) && world.all_live(&[1, 2])));
    }
}

#[test]
fn once_leave_returns_every_peer_knows() {
    let mut world = World::of_three(1);
    world.membership(3).begin_leave();
    world.until("a sees c leaving", |world| world.member(1, "c").unwrap().leaving);
    assert_eq!(world.liveness(1, "c"), Some(Liveness::Live));
    let began = world.sim.elapsed();
    world.on(3, async |membership| membership.leave().await);
    assert!(world.sim.elapsed() - began < ms(300), "it waited for the peers, not for its limit");
    world.during(secs(3), |world| {
        assert_eq!([1, 2, 3].map(|host| world.liveness(host, "c")), [Some(Liveness::Left); 3]);
        assert_eq!(world.error(3), None);
    });
}

#[test]
fn leaving_is_bounded_when_no_peer_can_hear_it() {
    let mut world = World::of_three(1);
    world.partition(3, &[1, 2]);
    let began = world.sim.elapsed();
    world.on(3, async |membership| membership.leave().await);
    assert!(world.sim.elapsed() - began < ms(1_200));
}

#[test]
fn a_restart_at_the_same_address_gets_in_at_once_and_its_past_never_returns() {
    let mut world = World::of_three(2);
    world.membership(3).publish("past", "yes".into());
    world.until("a has the value", |world| !world.member(1, "c").unwrap().values.is_empty());
    world.start(plan("c", 3, &[1, 2, 3]).generation(101));
    assert!(world.until_started(3) < ms(100));
    assert!(world.until_all_live(&[1, 2, 3]) < ms(600));
    world.during(secs(8), |world| assert!(world.all_live(&[1, 2, 3])));
    assert_eq!((world.member(1, "c").unwrap().values.len(), world.error(3)), (0, None));
}

#[test]
fn a_wiped_node_with_a_lower_generation_gets_in_once_its_past_is_dead() {
    let mut world = World::of_three(2);
    let mut wiped = plan("c", 3, &[1]).generation(5);
    wiped.identity.store = StoreId(77);
    world.start(wiped);
    assert!(world.until_all_live(&[1, 2, 3]) < secs(2));
    assert_eq!(world.member(2, "c").unwrap().store, StoreId(77));
}

#[test]
fn a_paused_node_does_not_wake_to_suspect_everyone() {
    let mut world = World::of_three(3);
    world.on(1, async |membership| {
        let mut changes = membership.changes();
        tokio::time::advance(secs(20)).await;
        for _ in 0..10 {
            changes.changed().await.unwrap();
            assert!(changes.borrow().members.values().all(|m| m.liveness == Liveness::Live));
        }
    });
}

#[test]
fn a_node_that_died_during_a_partition_does_not_come_to_life_when_it_heals() {
    let mut world = World::of_three(4);
    world.partition(1, &[2, 3]);
    world.during(secs(3), |_| {});
    world.crash(3);
    world.during(secs(2), |_| {});
    world.repair(1, &[2, 3]);
    world.during(secs(3), |world| assert_eq!(world.liveness(1, "c"), Some(Liveness::Suspect)));
    assert!(world.all_live(&[1, 2]));
}

#[test]
fn a_partition_so_long_that_the_sides_forget_each_other_heals_without_a_live_seed() {
    let mut world = World::with_tick(5, ms(20));
    for (node, host) in [("a", 1), ("b", 2), ("c", 3)] {
        world.start(plan(node, host, &[1]));
    }
    world.until_all_live(&[1, 2, 3]);
    world.membership(2).remember(vec![at(1), at(2), at(3)]);
    world.crash(1);
    world.partition(2, &[3]);
    world.during(secs(11 * 60), |_| {});
    assert_eq!([2, 3].map(|host| world.view(host).members.len()), [1, 1]);
    world.repair(2, &[3]);
    // A round of probes lasts until the dead seed's has timed out, and a second's pause follows.
    assert!(world.until_all_live(&[2, 3]) < SILENCE + secs(2));
    assert_eq!(world.view(2).seeds.len(), 1);
}

#[test]
fn twenty_nodes_form_a_cluster_and_stay_live() {
    let mut world = World::with_tick(6, ms(10));
    let hosts = Vec::from_iter(1..=20);
    hosts.iter().for_each(|&host| world.start(plan(&format!("n{host}"), host, &[1, 2])));
    assert!(world.until_all_live(&hosts) < secs(3));
    world.during(secs(5), |world| assert!(world.all_live(&hosts)));
}
