//! Faults do what they say: otherwise every scenario would pass for nothing.

use std::time::SystemTime;

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    sockets::{SimDatagrams, SimListener, SimStream},
    *,
};
use crate::{
    actor::tests::{millis, secs},
    env::{Datagrams, Listener, Stream},
    node::Node,
    sim::{Cluster, Probe},
};

fn pass(network: &Network, span: Duration) {
    let mut network = network.lock();
    let steps = span.as_millis();
    for _ in 0..steps {
        let next = network.now + millis(1);
        network.deliver_until(next);
    }
}

fn connected() -> (Network, SimStream, Box<dyn Stream>) {
    let network = Network::new(fastrand::Rng::with_seed(1));
    (1..=2).for_each(|machines| network.lock().add_machine(vec![millis(10); machines]));
    let listener = SimListener::bind(&network, 1, address(1).port()).unwrap();
    let mut connecting = Box::pin(SimStream::connect(&network, 0, address(1)));
    assert!((&mut connecting).now_or_never().is_none());
    pass(&network, millis(30));
    let near = connecting.now_or_never().unwrap().unwrap();
    let (far, _) = listener.accept().now_or_never().unwrap().unwrap();
    (network, near, far)
}

fn link_fault(network: &Network, loss: f64, reorder: Duration) {
    network.lock().link_faults.insert((0, 1), LinkFault { loss, reorder, ..LinkFault::default() });
}

#[test]
fn a_connection_keeps_every_byte_in_order_where_datagrams_are_lost_and_overtaken() {
    let (network, mut near, mut far) = connected();
    let [from, to] = [0, 1].map(|it| SimDatagrams::bind(&network, it, address(it).port()).unwrap());
    link_fault(&network, 0.2, millis(50));
    for byte in 0..100 {
        near.write_u8(byte).now_or_never().unwrap().unwrap();
        from.send_to(&[byte], address(1)).now_or_never().unwrap().unwrap();
    }
    pass(&network, secs(60));
    let bytes: Vec<_> = std::iter::from_fn(|| far.read_u8().now_or_never()?.ok()).collect();
    assert_eq!(bytes, Vec::from_iter(0..100));
    let mut buffer = [0];
    let datagrams = std::iter::from_fn(|| to.recv_from(&mut buffer).now_or_never().map(|_| buffer));
    let datagrams: Vec<_> = datagrams.collect();
    assert!((65..95).contains(&datagrams.len()) && !datagrams.is_sorted(), "{datagrams:?}");
    drop((near, far));
    assert!(network.lock().pipes.is_empty());
}

#[test]
fn a_one_way_cut_delays_one_direction_until_after_it_heals() {
    let (network, mut near, mut far) = connected();
    link_fault(&network, 1.0, Duration::ZERO);
    near.write_u8(1).now_or_never().unwrap().unwrap();
    far.write_u8(2).now_or_never().unwrap().unwrap();
    pass(&network, secs(1));
    assert_eq!(near.read_u8().now_or_never().unwrap().unwrap(), 2);
    network.lock().link_faults.clear();
    assert!(far.read_u8().now_or_never().is_none());
    pass(&network, secs(1));
    assert_eq!(far.read_u8().now_or_never().unwrap().unwrap(), 1);
}

#[test]
fn a_machine_without_power_is_silent_and_resets_its_connections_when_it_is_back() {
    let (network, mut near, far) = connected();
    network.lock().set_powered(1, false);
    drop(far);
    near.write_u8(1).now_or_never().unwrap().unwrap();
    pass(&network, secs(1));
    assert!(near.read_u8().now_or_never().is_none());
    network.lock().set_powered(1, true);
    pass(&network, secs(1));
    assert!(near.read_u8().now_or_never().unwrap().is_err());
}

#[test]
fn a_pause_freezes_every_task_and_clocks_jump_drift_and_skew() {
    let mut cluster = Cluster::new(1, 1, Node::builder);
    let ticks = Probe::new();
    let recorder = ticks.clone();
    cluster.on(0, async |node| {
        let env = node.actors().env().clone();
        tokio::spawn(async move {
            loop {
                recorder.record((env.now(), env.wall_clock()));
                tokio::time::sleep(millis(100)).await;
            }
        });
    });
    let (before, wall): (_, SystemTime) = cluster.expect(&ticks);
    cluster.pause(0);
    cluster.run_for(secs(5));
    assert!(ticks.take_all().is_empty());
    cluster.world.hosts[0].set_skew(-60_000);
    cluster.resume(0);
    let (after, skewed) = cluster.expect(&ticks);
    assert!(after.since(before) >= secs(5) && skewed + secs(54) < wall);

    cluster.world.hosts[0].drift = 0.1;
    cluster.run_for(millis(5020));
    assert_eq!(ticks.take_all().len(), 55);
}
