//! Addresses that are used again, and a network that drops fragments.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    rc::Rc,
};

use super::*;
use crate::{
    ids::ClusterId,
    membership::Liveness,
    sim::world::{LinkFault, address},
};

/// Machines whose nodes can be given other seeds than the first three.
struct Machines {
    cluster: Cluster,
    seeds: Rc<RefCell<BTreeMap<usize, Vec<usize>>>>,
}

impl Machines {
    /// A cluster on machines 0 to 2. Machines 3 to 5 are off. Machine 5 is for a client.
    fn new(seed: u64) -> Self {
        let seeds = Rc::new(RefCell::new(BTreeMap::<usize, Vec<usize>>::new()));
        let chosen = seeds.clone();
        let mut cluster = Cluster::new(seed, 3, move |mut config: Config| {
            let machine = number(&config.node.name);
            if let Some(seeds) = chosen.borrow().get(&machine) {
                config.cluster.seeds = seeds.iter().map(|&it| address(it).to_string()).collect();
                config.cluster.bootstrap_expect = seeds.len().max(1);
            }
            config.cluster.shards = 4;
            config.node.client = machine == 5;
            Node::builder(config)
        });
        for _ in 3..6 {
            let machine = cluster.add();
            cluster.wipe(machine);
        }
        Self { cluster, seeds }
    }

    fn start_fresh(&mut self, machines: &[usize], seeds: &[usize]) {
        for &machine in machines {
            self.seeds.borrow_mut().insert(machine, seeds.to_vec());
            self.cluster.wipe(machine);
            self.cluster.restart(machine);
        }
    }

    fn restart_damaged(&mut self, machine: usize) {
        self.cluster.crash(machine);
        self.cluster.disk(machine).corrupt();
        self.cluster.restart(machine);
    }

    /// Stops the cluster, and founds another on machine 2.
    fn give_away_the_last_seed(&mut self) {
        (0..3).for_each(|machine| self.cluster.crash(machine));
        self.start_fresh(&[2], &[]);
        self.cluster_of(2);
    }

    /// Waits until the node is ready.
    fn cluster_of(&mut self, machine: usize) -> ClusterId {
        self.cluster.on(machine, async |node| {
            node.ready(secs(60)).await.unwrap();
            node.view().members[node.name()].cluster.unwrap()
        })
    }

    /// Why the node is not ready after a long wait.
    fn obstacle_of(&mut self, machine: usize) -> String {
        let waited = self.cluster.on(machine, async |node| node.ready(secs(20)).await);
        waited.expect_err("it is in a cluster").to_string()
    }

    fn live_at(&mut self, machine: usize) -> BTreeSet<usize> {
        let view = self.cluster.on(machine, async |node| node.view());
        let live = view.members.values().filter(|it| it.liveness == Liveness::Live);
        live.map(|it| number(&it.name)).collect()
    }
}

#[test]
fn a_new_cluster_on_a_dead_members_address_stays_apart_from_the_old_one() {
    for seed in 0..3 {
        let mut machines = Machines::new(seed);
        let old = machines.cluster_of(0);
        // The old cluster has long been calling when the companions start.
        machines.start_fresh(&[2], &[2, 3, 4]);
        machines.cluster.run_for(secs(3));
        machines.start_fresh(&[3, 4], &[2, 3, 4]);
        let new = [2, 3, 4].map(|machine| machines.cluster_of(machine));
        assert!(new[0] != old && new == [new[0]; 3], "{new:?} and {old:?}");

        machines.cluster.fill_cache(2, 8);
        assert_eq!([0, 3].map(|machine| machines.cluster.cached(machine, 8)), [0, 8]);
        assert_eq!(machines.live_at(0), [0, 1].into());
        assert_eq!(machines.live_at(3), [2, 3, 4].into());
    }
}

#[test]
fn a_client_on_a_dead_clients_address_waits_for_the_cluster_of_its_seeds() {
    let mut machines = Machines::new(3);
    machines.cluster.restart(5);
    let old = machines.cluster_of(5);
    machines.start_fresh(&[5], &[3, 4]);
    machines.obstacle_of(5);
    machines.start_fresh(&[3, 4], &[3, 4]);
    assert_ne!(machines.cluster_of(5), old);
}

#[test]
fn a_fresh_node_whose_seeds_are_in_two_clusters_joins_neither() {
    let mut machines = Machines::new(4);
    machines.start_fresh(&[3], &[]);
    machines.cluster_of(3);
    machines.start_fresh(&[4], &[0, 3]);
    let obstacle = machines.obstacle_of(4);
    assert!(obstacle.contains("its seeds are in different clusters"), "{obstacle}");
}

#[test]
fn a_wiped_node_without_another_seed_neither_joins_nor_founds_while_a_cluster_calls() {
    for seeds in [&[][..], &[2]] {
        let mut machines = Machines::new(5);
        let old = machines.cluster_of(0);
        machines.start_fresh(&[2], seeds);
        let obstacle = machines.obstacle_of(2);
        assert!(obstacle.contains("to join it, add that address to cluster.seeds"), "{obstacle}");
        machines.start_fresh(&[2], &[0]);
        assert_eq!(machines.cluster_of(2), old);
    }
}

#[test]
fn wiped_nodes_that_are_each_others_only_seeds_found_no_second_cluster() {
    let mut machines = Machines::new(6);
    machines.start_fresh(&[1, 2], &[1, 2]);
    for machine in [1, 2] {
        let obstacle = machines.obstacle_of(machine);
        assert!(obstacle.contains("to join it, add that address to cluster.seeds"), "{obstacle}");
    }
}

/// Wipes both seeds of five members, `gap` apart. The old cluster is slow to reach the later.
fn assert_wiped_seeds_found_nothing(gap: Duration) {
    let mut machines = Machines::new(9);
    machines.start_fresh(&[3, 4], &[0, 1]);
    assert_eq!(machines.cluster_of(3), machines.cluster_of(4));
    machines.cluster.settle();
    machines.cluster.crash(1);
    machines.start_fresh(&[0], &[0, 1]);
    machines.cluster.run_for(gap);
    for member in 2..5 {
        (0..2).for_each(|seed| machines.cluster.cut(seed, member));
    }
    machines.start_fresh(&[1], &[0, 1]);
    machines.cluster.run_for(millis(800));
    machines.cluster.heal();
    let obstacle = machines.obstacle_of(0);
    assert!(obstacle.contains("to join it, add that address to cluster.seeds"), "{obstacle}");
}

#[test]
fn seeds_that_are_wiped_in_turn_found_no_second_cluster() {
    assert_wiped_seeds_found_nothing(secs(3));
}

#[test]
fn seeds_that_are_wiped_together_found_no_second_cluster() {
    assert_wiped_seeds_found_nothing(Duration::ZERO);
}

#[test]
fn a_cluster_that_has_stopped_calling_is_forgotten() {
    let mut machines = Machines::new(10);
    let old = machines.cluster_of(0);
    machines.start_fresh(&[2], &[]);
    machines.obstacle_of(2);
    (0..2).for_each(|machine| machines.cluster.crash(machine));
    assert_ne!(machines.cluster_of(2), old);
}

#[test]
fn a_damaged_node_without_another_seed_is_rebuilt_by_its_own_cluster() {
    let mut machines = Machines::new(11);
    let old = machines.cluster_of(2);
    machines.seeds.borrow_mut().insert(2, vec![2]);
    machines.restart_damaged(2);
    assert_eq!(machines.cluster_of(2), old);
}

#[test]
fn a_damaged_node_joins_no_other_cluster_and_advises_no_recovery_while_one_calls() {
    let mut machines = Machines::new(12);
    machines.give_away_the_last_seed();
    (0..2).for_each(|machine| machines.cluster.restart(machine));
    machines.restart_damaged(2);
    let obstacle = machines.obstacle_of(2);
    assert!(obstacle.contains("calls from") && !obstacle.contains("recover"), "{obstacle}");
}

#[test]
fn members_start_again_though_a_cluster_of_the_same_name_has_taken_a_seeds_address() {
    let mut machines = Machines::new(13);
    let old = machines.cluster_of(0);
    machines.give_away_the_last_seed();
    for machine in [0, 1] {
        machines.cluster.restart(machine);
        machines.cluster.run_for(secs(10));
    }
    assert_eq!(machines.cluster.running(), [0, 1, 2]);
    assert_eq!([0, 1].map(|machine| machines.cluster_of(machine)), [old; 2]);
}

#[test]
fn members_start_again_though_another_cluster_has_taken_a_seeds_address() {
    let is_taken = Rc::new(Cell::new(false));
    let is_other = is_taken.clone();
    let mut cluster = Cluster::new(7, 3, move |mut config: Config| {
        config.cluster.shards = 4;
        if is_other.get() && config.node.name == name(2) {
            config.cluster.name = "other".into();
            config.cluster.seeds.clear();
        }
        Node::builder(config)
    });
    (0..3).for_each(|machine| cluster.crash(machine));
    is_taken.set(true);
    cluster.wipe(2);
    for machine in [2, 0, 1] {
        cluster.restart(machine);
        cluster.run_for(secs(10));
    }
    cluster.fill_cache(0, 8);
    assert_eq!(cluster.cached(1, 8), 8);
}

/// The simulated network drops every datagram that a real one might have to cut into fragments.
#[test]
fn a_large_cluster_converges_on_a_lossy_network_that_drops_fragments() {
    const NODES: usize = 24;
    let mut cluster = Cluster::empty(8, 3, |mut config: Config| {
        // They do not compress, so all nodes' records together fill tens of datagrams.
        let mut random = fastrand::Rng::with_seed(number(&config.node.name) as u64);
        let label = |_| (0..40).map(|_| random.alphanumeric()).collect();
        config.node.capabilities = (0..32).map(label).collect();
        config.cluster.shards = 1;
        Node::builder(config)
    });
    let links = (0..NODES).flat_map(|from| (0..NODES).map(move |to| (from, to)));
    let lossy = LinkFault { loss: 0.02, ..LinkFault::default() };
    cluster.world.network.lock().link_faults.extend(links.map(|link| (link, lossy)));
    (0..NODES).for_each(|_| _ = cluster.add());
    let sees_all = async |node: Node| {
        let view = node.view();
        view.members.values().filter(|it| it.liveness == Liveness::Live).count() == NODES
    };
    while !(0..NODES).all(|node| cluster.on(node, sees_all)) {
        assert!(cluster.now() < secs(15), "gossip has not converged");
        cluster.run_for(millis(250));
    }
}
