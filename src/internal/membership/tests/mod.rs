//! Membership's promises, on a simulated network.

mod gossip;
mod liveness;
mod names;
mod seeds;

use std::{cell::RefCell, collections::BTreeMap, net::IpAddr, rc::Rc, time::Duration};

use futures_util::future::LocalBoxFuture;
use tokio::sync::mpsc;

use super::*;
use crate::{
    ids::{Generation, StoreId},
    sim::{SimEnv, Testbed},
    transport::{
        Identity,
        tests::{SILENCE, ms, name},
    },
};

const PORT: u16 = 7100;
const HOSTS: usize = 20;

/// Hosts count from 1, as their addresses do.
fn machine(host: u8) -> usize {
    usize::from(host) - 1
}

fn at(host: u8) -> SocketAddr {
    ([10, 0, 0, host], PORT).into()
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// How to start a node.
#[derive(Clone)]
struct Plan {
    identity: Identity,
    cluster: Option<ClusterId>,
    seeds: Vec<String>,
    env: fn(u64) -> SharedEnv,
}

fn plan(node: &str, host: u8, seeds: &[u8]) -> Plan {
    Plan {
        identity: Identity {
            cluster_name: "shop".into(),
            name: name(node),
            store: StoreId(host.into()),
            generation: Generation(100),
            address: at(host),
        },
        cluster: None,
        seeds: seeds.iter().map(|&seed| at(seed).to_string()).collect(),
        env: |seed| Arc::new(SimEnv::new(seed)),
    }
}

impl Plan {
    fn generation(mut self, generation: u64) -> Self {
        self.identity.generation = Generation(generation);
        self
    }

    fn cluster(self, id: u64) -> Self {
        Self { cluster: Some(ClusterId(id)), ..self }
    }
}

type Job = Box<dyn FnOnce(Membership) -> LocalBoxFuture<'static, ()>>;

/// What a story can see of the node that runs on a host.
#[derive(Default)]
struct Node {
    plan: Option<Plan>,
    membership: Option<Membership>,
    /// Why it did not start, or why it failed later.
    error: Option<Error>,
    jobs: Option<mpsc::UnboundedSender<Job>>,
}

struct World {
    sim: Testbed,
    nodes: BTreeMap<u8, Rc<RefCell<Node>>>,
}

impl World {
    fn new(seed: u64) -> Self {
        Self::with_tick(seed, ms(2))
    }

    fn with_tick(seed: u64, tick: Duration) -> Self {
        let mut sim = Testbed::new(seed, [10, 0, 0], HOSTS);
        sim.step = tick;
        Self { sim, nodes: BTreeMap::new() }
    }

    /// `a`, `b` and `c` on hosts 1 to 3, all of them seeds, once they see each other live.
    fn of_three(seed: u64) -> Self {
        let mut world = Self::new(seed);
        for (node, host) in [("a", 1), ("b", 2), ("c", 3)] {
            world.start(plan(node, host, &[1, 2, 3]));
        }
        world.until_all_live(&[1, 2, 3]);
        world
    }

    /// Starts a node, in place of any that runs on its host.
    fn start(&mut self, plan: Plan) {
        let IpAddr::V4(ip) = plan.identity.address.ip() else { unreachable!() };
        let host = ip.octets()[3];
        self.crash(host);
        let node = Rc::new(RefCell::new(Node { plan: Some(plan), ..Node::default() }));
        self.nodes.insert(host, node.clone());
        self.sim.start(machine(host), run(node));
    }

    fn crash(&mut self, host: u8) {
        self.sim.crash(machine(host));
    }

    fn partition(&mut self, host: u8, others: &[u8]) {
        others.iter().for_each(|&other| self.sim.cut(machine(host), machine(other)));
    }

    fn repair(&mut self, host: u8, others: &[u8]) {
        others.iter().for_each(|&other| self.sim.mend(machine(host), machine(other)));
    }

    /// Runs `job` on a node's host to its end.
    fn on<T: 'static>(&mut self, host: u8, job: impl AsyncFnOnce(Membership) -> T + 'static) -> T {
        let result = Rc::new(RefCell::new(None));
        let slot = result.clone();
        let job: Job = Box::new(|membership| {
            Box::pin(async move {
                let outcome = job(membership).await;
                *slot.borrow_mut() = Some(outcome);
            })
        });
        assert!(self.nodes[&host].borrow().jobs.as_ref().unwrap().send(job).is_ok());
        self.until("the job is done", |_| result.borrow().is_some());
        result.take().unwrap()
    }

    /// Returns the virtual time that it took.
    fn until(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) -> Duration {
        let began = self.sim.elapsed();
        while !condition(self) {
            assert!(self.sim.elapsed() - began < secs(30), "waited in vain until {what}");
            self.sim.step();
        }
        self.sim.elapsed() - began
    }

    /// Lets time pass, and checks `invariant` at every step.
    fn during(&mut self, span: Duration, mut invariant: impl FnMut(&Self)) {
        let end = self.sim.elapsed() + span;
        while self.sim.elapsed() < end {
            self.sim.step();
            invariant(self);
        }
    }

    fn until_started(&mut self, host: u8) -> Duration {
        self.until("the node has started", |world| world.nodes[&host].borrow().membership.is_some())
    }

    fn until_all_live(&mut self, hosts: &[u8]) -> Duration {
        self.until("all see each other live", |world| world.all_live(hosts))
    }

    fn until_error(&mut self, host: u8) -> (Error, Duration) {
        let took = self.until("the node has an error", |world| world.error(host).is_some());
        (self.error(host).unwrap(), took)
    }

    fn all_live(&self, hosts: &[u8]) -> bool {
        let sees = |observer, host: &u8| {
            let node = self.nodes[host].borrow();
            let identity = &node.plan.as_ref().unwrap().identity;
            self.view(observer).members.get(&identity.name).is_some_and(|member| {
                (member.liveness, member.address, member.generation)
                    == (Liveness::Live, identity.address, identity.generation)
            })
        };
        hosts.iter().all(|&observer| hosts.iter().all(|host| sees(observer, host)))
    }

    fn membership(&self, host: u8) -> Membership {
        self.nodes[&host].borrow().membership.clone().unwrap()
    }

    fn error(&self, host: u8) -> Option<Error> {
        self.nodes[&host].borrow().error.clone()
    }

    fn view(&self, host: u8) -> Arc<View> {
        self.nodes[&host].borrow().membership.as_ref().map(Membership::view).unwrap_or_default()
    }

    fn member(&self, observer: u8, node: &str) -> Option<Member> {
        self.view(observer).members.get(&name(node)).cloned()
    }

    fn liveness(&self, observer: u8, node: &str) -> Option<Liveness> {
        self.member(observer, node).map(|member| member.liveness)
    }
}

async fn run(node: Rc<RefCell<Node>>) {
    let Plan { identity, cluster, seeds, env } = node.borrow().plan.clone().unwrap();
    let env = env(identity.store.0);
    let listen = identity.address;
    let transport =
        Transport::bind(env.clone(), listen, identity, SILENCE, <_>::default()).await.unwrap();
    if let Some(cluster) = cluster {
        transport.set_cluster(cluster);
    }
    let zone = Some(format!("zone of {}", transport.identity().name));
    let config = Config {
        seeds,
        listen,
        zone,
        region: None,
        capabilities: [].into(),
        values: [].into(),
        gossip_interval: ms(250),
    };
    let error = match Membership::start(env, transport.clone(), config).await {
        Err(error) => error,
        Ok(membership) => {
            let (jobs, mut queued) = mpsc::unbounded_channel::<Job>();
            node.borrow_mut().jobs = Some(jobs);
            node.borrow_mut().membership = Some(membership.clone());
            loop {
                tokio::select! {
                    biased;
                    error = membership.failed() => break error,
                    Some(job) = queued.recv() => job(membership.clone()).await,
                }
            }
        }
    };
    transport.close();
    node.borrow_mut().error = Some(error);
    pending().await
}
