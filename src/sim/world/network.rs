//! Links between machines, and what is on its way over them. No real socket is involved.
//!
//! A datagram is lost, or overtaken, as its link decides. A connection behaves as TCP does: its
//! bytes arrive in order, and a lost segment holds back all later ones until it is sent again.

use std::{
    collections::{BTreeMap, VecDeque},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    task::Waker,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use xxhash_rust::xxh3::Xxh3Default;

use super::pipe::{Pipe, PipeId};
use crate::{collections::VecMap, sim::names::Link};

const SUBNET: [u8; 3] = [192, 168, 0];
const PORT: u16 = 7101;

/// One packet in four is late by up to this, so that seeds differ in the order of arrivals.
const JITTER_MICROS: u64 = 2000;

/// What a socket holds for a process that does not read: datagrams, or connections to accept.
const BACKLOG_MAX: usize = 1024;

/// IPv6's least MTU, less its headers. A longer datagram may be cut into fragments, which many
/// networks drop, and so this one does.
const DATAGRAM_BYTES_MAX: usize = 1280 - 48;

/// A machine and a port.
pub(super) type Port = (usize, u16);

/// Where a machine's node listens.
pub(crate) fn address(machine: usize) -> SocketAddr {
    (ip_in(SUBNET, machine), PORT).into()
}

fn ip_in([a, b, c]: [u8; 3], machine: usize) -> IpAddr {
    Ipv4Addr::new(a, b, c, machine as u8 + 1).into()
}

/// What is wrong with a link, in one direction.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct LinkFault {
    /// The share of packets; 1 for a cut.
    pub(crate) loss: f64,
    pub(crate) delay: Duration,
    /// Each packet is held for a random time up to this.
    pub(crate) reorder: Duration,
    /// The bytes that each connection carries in a second.
    pub(crate) rate: Option<u64>,
    /// A connection's longer segments are always lost, as on a path with too small an MTU.
    pub(crate) segment_bytes_max: Option<usize>,
}

#[derive(Clone)]
pub(crate) struct Network(Arc<Mutex<NetworkState>>);

pub(crate) struct NetworkState {
    pub(crate) link_faults: BTreeMap<Link, LinkFault>,
    /// A hash of every packet that was sent: when, from where, to where, and its bytes.
    pub(crate) trace: Xxh3Default,
    pub(crate) datagram_bytes: u64,
    pub(crate) stream_bytes: u64,
    /// The machines that a name lists, by the machine that asks and the name.
    pub(crate) names: VecMap<(usize, String), Vec<usize>>,
    /// The first three bytes of every machine's address.
    pub(super) subnet: [u8; 3],
    pub(crate) datagram_bytes_max: usize,
    pub(super) now: Duration,
    pub(super) machines: Vec<Interface>,
    pub(super) pipes: BTreeMap<PipeId, Pipe>,
    pub(super) listeners: VecMap<Port, SocketQueue<PipeId>>,
    pub(super) datagram_sockets: VecMap<Port, SocketQueue<(Bytes, Port)>>,
    pub(super) serial: u64,
    /// By the time at which each is due, and its serial number.
    pub(super) events: BTreeMap<(Duration, u64), Arrival>,
    rng: fastrand::Rng,
}

pub(super) struct Interface {
    /// One way, to itself and to each machine with a lower number.
    latencies: Vec<Duration>,
    pub(super) powered: bool,
    /// Its process is being killed, so what its destructors send must reach nobody.
    pub(super) muted: bool,
}

pub(super) enum Arrival {
    Datagram {
        from: Port,
        to: Port,
        bytes: Bytes,
    },
    /// A pipe's first segment is due.
    Segment(PipeId),
}

/// What a bound port holds until its process takes it.
pub(super) struct SocketQueue<T> {
    pub(super) items: VecDeque<T>,
    pub(super) reader: Option<Waker>,
}

impl<T> SocketQueue<T> {
    pub(super) fn new() -> Self {
        Self { items: VecDeque::new(), reader: None }
    }

    /// Returns whether there was room.
    pub(super) fn offer(&mut self, item: T) -> bool {
        let has_room = self.items.len() < BACKLOG_MAX;
        self.items.extend(has_room.then_some(item));
        wake(&mut self.reader);
        has_room
    }
}

pub(super) fn wake(waiter: &mut Option<Waker>) {
    if let Some(waker) = waiter.take() {
        waker.wake();
    }
}

impl Network {
    pub(super) fn new(rng: fastrand::Rng) -> Self {
        Self(Arc::new(Mutex::new(NetworkState {
            link_faults: BTreeMap::new(),
            trace: Xxh3Default::new(),
            datagram_bytes: 0,
            stream_bytes: 0,
            names: VecMap::new(),
            subnet: SUBNET,
            datagram_bytes_max: DATAGRAM_BYTES_MAX,
            now: Duration::ZERO,
            machines: Vec::new(),
            pipes: BTreeMap::new(),
            listeners: VecMap::new(),
            datagram_sockets: VecMap::new(),
            serial: 0,
            events: BTreeMap::new(),
            rng,
        })))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, NetworkState> {
        self.0.lock()
    }
}

impl NetworkState {
    pub(super) fn add_machine(&mut self, latencies: Vec<Duration>) {
        self.machines.push(Interface { latencies, powered: true, muted: false });
    }

    pub(super) fn set_powered(&mut self, machine: usize, powered: bool) {
        self.machines[machine].powered = powered;
        if !powered {
            for pipe in self.pipes.values_mut().filter(|it| it.from == machine) {
                pipe.unsent.clear();
            }
        }
    }

    pub(super) fn ip_of(&self, machine: usize) -> IpAddr {
        ip_in(self.subnet, machine)
    }

    pub(super) fn address_of(&self, (machine, port): Port) -> SocketAddr {
        (self.ip_of(machine), port).into()
    }

    /// `None` if no machine has the address.
    pub(super) fn port_of(&self, address: SocketAddr) -> Option<Port> {
        let IpAddr::V4(ip) = address.ip() else { return None };
        let port = (usize::from(ip.octets()[3]).checked_sub(1)?, address.port());
        (port.0 < self.machines.len() && self.address_of(port) == address).then_some(port)
    }

    pub(super) fn send_datagram(&mut self, from: Port, to: Port, bytes: &[u8]) {
        if !self.machines[from.0].muted && bytes.len() <= self.datagram_bytes_max {
            self.record(from.0, to.0, bytes);
            self.datagram_bytes += bytes.len() as u64;
            let due = self.arrival(from.0, to.0);
            let bytes = Bytes::copy_from_slice(bytes);
            self.schedule(due, Arrival::Datagram { from, to, bytes });
        }
    }

    pub(super) fn schedule(&mut self, due: Duration, event: Arrival) {
        self.serial += 1;
        self.events.insert((due, self.serial), event);
    }

    pub(super) fn record(&mut self, from: usize, to: usize, bytes: &[u8]) {
        let head = [self.now.as_micros() as u64, from as u64, to as u64, bytes.len() as u64];
        self.trace.update(head.map(u64::to_le_bytes).as_flattened());
        self.trace.update(bytes);
    }

    pub(crate) fn set_latency(&mut self, one: usize, other: usize, latency: Duration) {
        self.machines[one.max(other)].latencies[one.min(other)] = latency;
    }

    pub(super) fn latency(&self, from: usize, to: usize) -> Duration {
        self.machines[from.max(to)].latencies[from.min(to)]
    }

    /// When a packet that is sent now is due.
    pub(super) fn arrival(&mut self, from: usize, to: usize) -> Duration {
        let link_fault = self.link_faults.get(&(from, to)).copied().unwrap_or_default();
        let jitter = if self.rng.u8(..4) == 0 { JITTER_MICROS } else { 0 };
        let held = self.rng.u64(..=jitter + link_fault.reorder.as_micros() as u64);
        self.now + self.latency(from, to) + link_fault.delay + Duration::from_micros(held)
    }

    /// Decides the fate of a packet that is due.
    pub(super) fn loses(&mut self, from: usize, to: usize) -> bool {
        let loss = self.link_faults.get(&(from, to)).map(|link_fault| link_fault.loss);
        !self.machines[to].powered || loss.is_some_and(|loss| self.rng.f64() < loss)
    }
}
