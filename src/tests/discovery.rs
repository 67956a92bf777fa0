//! Nodes find each other by names whose addresses come late, differ and change.
//!
//! A machine has one address for good, so a node moves by taking its name and disk to another.

use std::{cell::RefCell, collections::BTreeSet, rc::Rc};

use super::*;
use crate::Error;

struct Platform {
    cluster: Cluster,
    /// By machine: the number of the node that runs there.
    tenants: Rc<RefCell<Vec<usize>>>,
}

impl Platform {
    /// Nothing runs yet. Every node will listen on `0.0.0.0`, with `shop` as its only seed.
    fn new(seed: u64, machines: usize, adjust: fn(&mut Config)) -> Self {
        let tenants = Rc::new(RefCell::new(Vec::from_iter(0..machines)));
        let placed = tenants.clone();
        let application = application(&Witness::default(), adjust);
        let mut cluster = Cluster::empty(seed, 3, move |mut config: Config| {
            config.node.name = name(placed.borrow()[number(&config.node.name)]);
            config.node.listen.set_ip([0, 0, 0, 0].into());
            config.cluster.seeds = vec!["shop:7101".into()];
            application(config)
        });
        for machine in 0..machines {
            cluster.add();
            cluster.crash(machine);
        }
        Self { cluster, tenants }
    }

    /// Three nodes on the first machines.
    fn founded(seed: u64, machines: usize) -> Self {
        let mut platform = Self::new(seed, machines, |_| {});
        platform.list("shop", &[0, 1, 2]);
        platform.start(&[0, 1, 2]);
        platform.settle(&[0, 1, 2]);
        platform
    }

    fn list(&mut self, name: &str, machines: &[usize]) {
        self.list_to(&Vec::from_iter(0..self.cluster.world.hosts.len()), name, machines);
    }

    fn list_to(&mut self, askers: &[usize], name: &str, machines: &[usize]) {
        let entries = askers.iter().map(|&asker| ((asker, name.to_owned()), machines.to_vec()));
        self.cluster.world.network.lock().names.extend(entries);
    }

    fn start(&mut self, machines: &[usize]) {
        machines.iter().for_each(|&machine| self.cluster.restart(machine));
    }

    /// Kills what runs on two machines, and gives each the other's node.
    fn swap(&mut self, one: usize, other: usize) {
        self.cluster.crash(one);
        self.cluster.crash(other);
        let disks = (self.cluster.disk(other), self.cluster.disk(one));
        (self.cluster.world.hosts[one].disk, self.cluster.world.hosts[other].disk) = disks;
        self.tenants.borrow_mut().swap(one, other);
    }

    /// Waits until these machines' nodes are one settled cluster, whose roster has their addresses.
    fn settle(&mut self, machines: &[usize]) {
        self.cluster.wait("all run", |cluster| cluster.running() == machines);
        self.cluster.settle();
        let address = |&machine: &usize| crate::sim::world::address(machine);
        let expected: BTreeSet<_> = machines.iter().map(address).collect();
        self.cluster.wait("the roster has the addresses", |cluster| {
            let roster = cluster.on(machines[0], async |node| node.shards().roster().unwrap());
            roster.members.values().map(|it| it.address).collect::<BTreeSet<_>>() == expected
        });
        self.cluster.fill_cache(machines[0], 24);
        assert!(machines.iter().all(|&machine| self.cluster.cached(machine, 24) == 24));
    }

    fn unready(&mut self, machine: usize) -> String {
        self.cluster.on(machine, async |it| it.ready(Duration::ZERO).await.unwrap_err().to_string())
    }
}

#[test]
fn a_name_that_does_not_resolve_yet_is_waited_for_and_named() {
    let mut platform = Platform::new(1, 3, |_| {});
    platform.start(&[0, 1, 2]);
    platform.cluster.run_for(secs(20));
    let reason = platform.unready(0);
    assert!(reason.contains("seed shop:7101 has not answered (cannot resolve"), "{reason}");
    platform.list("shop", &[0, 1, 2]);
    platform.settle(&[0, 1, 2]);
}

#[test]
fn nodes_that_are_listed_only_to_themselves_found_nothing() {
    let mut platform = Platform::new(2, 3, |config| config.cluster.bootstrap_expect = 1);
    (0..3).for_each(|machine| platform.list_to(&[machine], "shop", &[machine]));
    platform.start(&[0, 1, 2]);
    platform.cluster.run_for(secs(20));
    let reason = platform.unready(1);
    assert!(reason.contains("lists only this node so far"), "{reason}");
    platform.list("shop", &[0, 1, 2]);
    platform.settle(&[0, 1, 2]);
}

#[test]
fn halves_that_are_listed_apart_for_a_moment_found_one_cluster() {
    let mut platform = Platform::new(3, 4, |config| config.cluster.bootstrap_expect = 2);
    [[0, 1], [2, 3]].iter().for_each(|half| platform.list_to(half, "shop", half));
    platform.start(&[0, 1, 2, 3]);
    platform.cluster.run_for(millis(2500));
    platform.list("shop", &[0, 1, 2, 3]);
    platform.settle(&[0, 1, 2, 3]);
}

#[test]
fn a_silent_node_that_only_one_founder_knows_of_blocks_them_all() {
    let mut platform = Platform::new(4, 4, |_| {});
    platform.list("shop", &[0, 1, 2]);
    platform.list_to(&[2], "shop", &[0, 1, 2, 3]);
    platform.start(&[0, 1, 2]);
    platform.cluster.run_for(secs(10));
    let reason = platform.unready(0);
    assert!(reason.contains("on c, seed shop:7101 has not answered (192.168.0.4"), "{reason}");
    platform.start(&[3]);
    platform.settle(&[0, 1, 2, 3]);
}

#[test]
fn with_a_majority_expected_no_answers_found_two_clusters() {
    for seed in 0..2 {
        let mut platform = Platform::new(seed, 5, |_| {});
        platform.start(&[0, 1, 2, 3, 4]);
        for _ in 0..3 {
            for asker in 0..5 {
                let listed = (0..5).filter(|_| platform.cluster.rng().u8(..3) == 0);
                let listed: Vec<_> = listed.collect();
                platform.list_to(&[asker], "shop", &listed);
            }
            let span = millis(platform.cluster.rng().u64(500..6000));
            platform.cluster.run_for(span);
        }
        platform.list("shop", &[0, 1, 2, 3, 4]);
        platform.settle(&[0, 1, 2, 3, 4]);
    }
}

#[test]
fn a_node_comes_back_on_a_new_address_before_the_name_lists_it() {
    let mut platform = Platform::founded(5, 4);
    platform.swap(2, 3);
    platform.start(&[3]);
    platform.settle(&[0, 1, 3]);
}

#[test]
fn two_nodes_swap_addresses() {
    for seed in 0..3 {
        let mut platform = Platform::founded(seed, 3);
        platform.swap(0, 1);
        platform.cluster.run_for(secs(seed));
        platform.start(&[0, 1]);
        platform.settle(&[0, 1, 2]);
    }
}

#[test]
fn a_whole_cluster_comes_back_on_new_addresses_and_on_each_others() {
    let mut platform = Platform::founded(6, 6);
    (0..3).for_each(|machine| platform.swap(machine, machine + 3));
    platform.start(&[3, 4, 5]);
    platform.cluster.run_for(secs(10));
    platform.list("shop", &[3, 4, 5]);
    platform.settle(&[3, 4, 5]);

    platform.swap(3, 4);
    platform.swap(4, 5);
    platform.start(&[3, 4, 5]);
    platform.settle(&[3, 4, 5]);
}

#[test]
fn an_advertised_name_is_waited_for_but_not_for_ever() {
    let mut platform = Platform::new(7, 3, |config| config.node.advertise = Some("me".into()));
    platform.list("shop", &[0, 1, 2]);
    platform.start(&[0]);
    let error = platform.cluster.failure(0);
    assert!(
        matches!(&error, Error::Listen(it) if it.contains("cannot resolve me:7101")),
        "{error}"
    );

    platform.start(&[0, 1, 2]);
    platform.cluster.run_for(secs(10));
    platform.list("me", &[0, 1, 2]);
    platform.settle(&[0, 1, 2]);
}

#[test]
fn a_node_stops_when_the_name_that_it_advertised_turns_out_to_have_been_stale() {
    let mut platform = Platform::new(8, 2, |config| config.node.advertise = Some("me".into()));
    platform.list("me", &[1]);
    platform.start(&[0]);
    let advertised = platform.cluster.on(0, async |node| node.address());
    assert_eq!(advertised.to_string(), "192.168.0.2:7101");
    platform.cluster.run_for(secs(10));
    platform.list("me", &[0]);
    let error = platform.cluster.failure(0).to_string();
    assert!(error.contains("changed from 192.168.0.2 to 192.168.0.1"), "{error}");
}
