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
