//! Two nodes with one name.

use super::*;

fn in_use(node: &str, holder: u8) -> Error {
    Error::NameInUse { name: name(node), holder: at(holder) }
}

#[test]
fn a_twin_does_not_start_and_nobody_notices_it() {
    // One seed knows of the incumbent, and the other is the incumbent.
    for seed in [1, 3] {
        let mut world = World::of_three(1);
        world.start(plan("c", 4, &[seed]).generation(200));
        world.during(ms(4_900), |world| {
            assert!(world.all_live(&[1, 2, 3]) && world.error(4).is_none());
        });
        let (error, took) = world.until_error(4);
        assert_eq!(error, in_use("c", 3));
        assert!(took < ms(300) && world.view(4).members.is_empty());
    }
}

#[test]
fn a_restart_at_a_new_address_gets_in_once_the_old_one_is_seen_dead() {
    let mut world = World::of_three(2);
    world.crash(3);
    let mut moved = plan("c", 4, &[1, 2]).generation(101);
    moved.identity.store = StoreId(3);
    world.start(moved);
    assert!(world.until_all_live(&[1, 2, 4]) < secs(3));
    world.during(secs(10), |world| assert!(world.all_live(&[1, 2, 4]) && world.error(4).is_none()));
}

#[test]
fn a_twin_that_slipped_in_fails_whatever_its_clock_and_the_incumbent_never_does() {
    for (seed, generation) in (0..6).zip([1, 100, 200].into_iter().cycle()) {
        let mut world = World::of_three(seed);
        world.during(secs(1), |_| {});
        world.start(plan("c", 4, &[]).generation(generation));
        world.until_started(4);
        // Its own probes are refused, so it must be found by a node that does not know better.
        world.start(plan("d", 5, &[1, 4]));
        world.until("the twin fails", |world| {
            assert!(world.all_live(&[1, 2, 3]));
            world.error(4).is_some()
        });
        assert_eq!(world.error(4), Some(in_use("c", 3)));
        world.during(secs(8), |world| assert!(world.all_live(&[1, 2, 3, 5])));
        assert_eq!(world.error(3), None);

        world.crash(3);
        world.during(secs(3), |world| assert_eq!(world.member(1, "c").unwrap().address, at(3)));
        assert_eq!(world.liveness(1, "c"), Some(Liveness::Suspect));
    }
}

#[test]
fn a_twin_that_joined_while_the_incumbent_was_cut_off_fails_when_that_heals() {
    let mut world = World::of_three(3);
    world.partition(3, &[1, 2]);
    world.start(plan("c", 4, &[1]).generation(1));
    world.partition(3, &[4]);
    world.until_all_live(&[1, 2, 4]);
    world.during(secs(20), |_| {});
    world.repair(3, &[1, 2, 4]);
    assert_eq!(world.until_error(4).0, in_use("c", 3));
    world.until_all_live(&[1, 2, 3]);
    assert_eq!(world.error(3), None);
}

#[test]
fn of_twins_that_started_together_exactly_one_stays() {
    for seed in 0..5 {
        let mut world = World::new(seed);
        world.start(plan("a", 1, &[]));
        world.start(plan("a", 2, &[]));
        world.start(plan("b", 3, &[1, 2]));
        world.during(secs(15), |_| {});
        assert_eq!([1, 2].map(|host| world.error(host)), [None, Some(in_use("a", 1))]);
        assert!(world.all_live(&[1, 3]));
    }
}

#[test]
fn a_member_keeps_its_name_against_an_older_node_that_never_joined() {
    let mut world = World::new(4);
    world.start(plan("a", 1, &[3]));
    world.start(plan("b", 3, &[2]).cluster(7));
    world.during(secs(10), |_| {});
    world.start(plan("a", 2, &[]).cluster(7).generation(101));
    assert_eq!(world.until_error(1).0, in_use("a", 2));
    world.during(secs(8), |world| assert!(world.all_live(&[2, 3]) && world.error(2).is_none()));
}
