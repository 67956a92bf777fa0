//! What gossip carries, and what it keeps out.

use chitchat::{ChitchatId, Serializable};

use super::*;
use crate::{
    env::Env,
    membership::{
        datagram::Sender,
        filter::INCARNATIONS_MAX,
        record::{ENTRY_BYTES_MAX, KEYS_MAX},
    },
    transport::Lane,
};

/// Sends `datagrams` to host 1, from a spare port of host 2.
fn inject(world: &mut World, datagrams: Vec<Vec<u8>>) {
    world.on(2, async |_| {
        let socket = SimEnv::new(0).bind_datagrams(([10, 0, 0, 2], 9).into()).await.unwrap();
        for datagram in datagrams {
            socket.send_to(&datagram, at(1)).await.unwrap();
            tokio::time::sleep(ms(5)).await;
        }
    });
}

/// chitchat's opening message, from a node that knows only itself.
fn syn(generation: u64) -> Vec<u8> {
    let mut message = [&45_139u16.to_le_bytes()[..], &[0, 0], &1u16.to_le_bytes()].concat();
    let id = ChitchatId::new(StoreId(9).to_string(), generation, ([10, 0, 0, 2], 9).into());
    id.serialize(&mut message);
    message.extend([1u64, 0, 0].map(u64::to_le_bytes).concat());
    message.extend([0, 0]);
    message
}

#[test]
fn values_spread_change_and_are_retracted() {
    let mut world = World::of_three(1);
    let (a, values) =
        (world.membership(1), |world: &World, at| world.member(at, "a").unwrap().values);
    a.publish("étage", "1".into());
    a.publish("node", "not the record".into());
    a.publish("gone", "at once".into());
    a.retract("gone");
    let mut expected: BTreeMap<_, _> =
        [("étage", "1"), ("node", "not the record")].map(|(k, v)| (k.into(), v.into())).into();
    assert!(world.until("a shows them", |world| values(world, 1) == expected) < ms(20));
    assert!(world.until("c has them", |world| values(world, 3) == expected) < ms(350));
    a.publish("étage", "2".into());
    a.retract("node");
    expected = [("étage".into(), "2".into())].into();
    world.until("c has the change", |world| values(world, 3) == expected);
}

#[test]
fn a_state_larger_than_a_datagram_spreads_and_one_over_the_limits_blocks_nothing() {
    let mut world = World::of_three(2);
    let a = world.membership(1);
    let mut random = fastrand::Rng::with_seed(2);
    a.publish("huge", "small at first".into());
    a.publish("huge", "x".repeat(ENTRY_BYTES_MAX));
    for key in 0..KEYS_MAX + 10 {
        a.publish(&key.to_string(), (0..200).map(|_| random.alphanumeric()).collect());
    }
    world.until("c has them all", |world| world.member(3, "a").unwrap().values.len() == KEYS_MAX);
    assert_eq!(world.member(3, "a").unwrap().values, world.member(1, "a").unwrap().values);
    assert!(!world.member(3, "a").unwrap().values.contains_key("huge"));
}

#[test]
fn the_view_is_sent_every_interval_and_fills_the_address_book() {
    let mut world = World::of_three(3);
    world.on(1, async |membership| {
        assert!(membership.shared.transport.link(&name("c"), Lane::Raft).is_none());
        let mut changes = membership.changes();
        for _ in 0..10 {
            tokio::time::timeout(ms(260), changes.changed()).await.unwrap().unwrap();
        }
        let link = membership.shared.transport.link(&name("c"), Lane::Raft).unwrap();
        assert_eq!(link.peer().address, at(3));
    });
}

#[test]
fn nodes_that_join_different_clusters_part_and_a_fresh_node_talks_to_neither() {
    let mut world = World::of_three(4);
    world.membership(1).set_cluster(ClusterId(1));
    world.membership(2).set_cluster(ClusterId(2));
    world.during(secs(4), |_| {});
    world.during(secs(3), |world| {
        for (observer, node) in [(1, "b"), (2, "a"), (3, "a"), (3, "b")] {
            assert_ne!(world.liveness(observer, node), Some(Liveness::Live));
        }
    });
}

#[test]
fn garbage_does_not_disturb_gossip() {
    let mut world = World::of_three(5);
    let mut random = fastrand::Rng::with_seed(5);
    let mut noise = |size| (0..size).map(|_| random.u8(..)).collect::<Vec<_>>();
    let mut datagrams = [0, 1, 40, 9_000, 65_000].map(&mut noise).to_vec();
    datagrams.push([b"grgs\x02".to_vec(), noise(100)].concat());
    datagrams.push(syn(1));
    datagrams.extend(Sender::new("shop", None, Generation(1)).wrap(1, &noise(100)));
    inject(&mut world, datagrams);
    world.during(secs(3), |world| assert!(world.all_live(&[1, 2, 3]) && world.error(1).is_none()));
}

#[test]
fn a_node_that_restarts_in_a_loop_cannot_end_its_peers_gossip() {
    let mut world = World::of_three(6);
    let restarts = (1_000..1_000 + 3 * INCARNATIONS_MAX as u64).flat_map(|generation| {
        Vec::from_iter(Sender::new("shop", None, Generation(generation)).wrap(1, &syn(generation)))
    });
    inject(&mut world, restarts.collect());
    world.during(secs(2), |world| assert!(world.all_live(&[1, 2, 3]) && world.error(1).is_none()));
}
