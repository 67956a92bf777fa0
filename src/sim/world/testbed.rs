//! Machines of the simulated world without nodes on them, for the tests of single layers such as
//! the transport and membership.

use std::{cell::RefCell, rc::Rc, time::Duration};

use super::{
    env::SimEnv,
    host::SimHost,
    network::{LinkFault, Network},
};
use crate::sim::panics;

const LATENCY: Duration = Duration::from_millis(1);

/// All that UDP can carry, so that a test can send what is too large.
const DATAGRAM_BYTES_MAX: usize = 65_507;

/// Virtual time after which a story counts as hung.
const STORY_TIME_MAX: Duration = Duration::from_secs(600);

thread_local! {
    /// The machine whose tasks are running now, and its network.
    static RUNNING: RefCell<Option<(usize, Network)>> = const { RefCell::new(None) };
}

impl SimEnv {
    /// In a task of a [`Testbed`], the environment of that task's machine. Anywhere else, that of
    /// a machine whose network delivers nothing; all else then works in any `LocalSet` on paused
    /// tokio time.
    pub(crate) fn new(seed: u64) -> Self {
        let (machine, network) = RUNNING.with_borrow(Clone::clone).unwrap_or_else(|| {
            let network = Network::new(fastrand::Rng::with_seed(seed));
            network.lock().add_machine(vec![LATENCY]);
            (0, network)
        });
        let started = network.lock().now;
        Self::on_machine(machine, network, seed, started, Default::default())
    }
}

/// A panic in any task fails the test, even if it was caught.
pub(crate) struct Testbed {
    /// How far time moves at once.
    pub(crate) step: Duration,
    /// A panic whose message contains this does not fail the test.
    pub(crate) expected_panic: Option<&'static str>,
    now: Duration,
    network: Network,
    hosts: Vec<SimHost>,
}

impl Testbed {
    /// Machine 0 has the address 1 in `subnet`, and so on. No real socket is involved.
    pub(crate) fn new(seed: u64, subnet: [u8; 3], machines: usize) -> Self {
        panics::watch();
        let network = Network::new(fastrand::Rng::with_seed(seed));
        network.lock().subnet = subnet;
        network.lock().datagram_bytes_max = DATAGRAM_BYTES_MAX;
        let mut hosts = Vec::new();
        for machine in 0..machines {
            network.lock().add_machine(vec![LATENCY; machine + 1]);
            hosts.push(SimHost::new(machine, network.clone()));
        }
        Self { step: LATENCY, expected_panic: None, now: Duration::ZERO, network, hosts }
    }

    /// One machine, at 127.0.0.1.
    pub(crate) fn loopback() -> Self {
        Self::new(1, [127, 0, 0], 1)
    }

    /// Runs `story` on machine 0, to its end.
    pub(crate) fn run(mut self, story: impl Future<Output = ()> + 'static) {
        let held_by_story = Rc::new(());
        let running = Rc::downgrade(&held_by_story);
        self.start(0, async move {
            story.await;
            drop(held_by_story);
        });
        while running.strong_count() > 0 {
            assert!(self.now < STORY_TIME_MAX, "the story hangs");
            self.step();
        }
    }

    /// Starts a process, in place of any that runs on the machine.
    pub(crate) fn start(&mut self, machine: usize, main: impl Future<Output = ()> + 'static) {
        self.hosts[machine].start_process().spawn(Box::pin(main));
    }

    pub(crate) fn crash(&mut self, machine: usize) {
        self.hosts[machine].crash();
    }

    /// Loses all packets between two machines.
    pub(crate) fn cut(&mut self, one: usize, other: usize) {
        self.set_link(one, other, LinkFault { loss: 1.0, ..LinkFault::default() });
    }

    /// Holds back each packet that is sent between two machines from now on.
    pub(crate) fn delay(&mut self, one: usize, other: usize, delay: Duration) {
        self.set_link(one, other, LinkFault { delay, ..LinkFault::default() });
    }

    pub(crate) fn mend(&mut self, one: usize, other: usize) {
        self.set_link(one, other, LinkFault::default());
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.now
    }

    pub(crate) fn step(&mut self) {
        self.network.lock().deliver_until(self.now);
        for (machine, host) in self.hosts.iter_mut().enumerate() {
            RUNNING.set(Some((machine, self.network.clone())));
            host.run_for(self.step);
            RUNNING.set(None);
            assert!(host.outcome.is_none(), "machine {machine}: {:?}", host.outcome);
        }
        self.now += self.step;
        for panic in panics::take() {
            assert!(self.expected_panic.is_some_and(|text| panic.contains(text)), "{panic}");
        }
    }

    fn set_link(&mut self, one: usize, other: usize, fault: LinkFault) {
        self.network.lock().link_faults.extend([((one, other), fault), ((other, one), fault)]);
    }
}
