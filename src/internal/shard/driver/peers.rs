//! Sends and receives the drivers' packets, and remembers what each says of its sender.
//!
//! Entries have one connection, and probes, votes and claims another, so either may pass the other
//! by any time. Raft allows that: a probe names only a commit index that its receiver has
//! acknowledged, and a successor that is told to campaign before it has the whole log gets no
//! vote from a replica that has more. Acknowledgements go with the entries, unless many of those are under way.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::sync::mpsc;

use super::appends::AppendQueue;
use crate::{
    codec::{self, frame},
    collections::VecMap,
    env::Moment,
    ids::{NodeName, ShardId},
    shard::wire::{Delays, Packet, SenderReport},
    transport::{Lane, Link, LinkService, Receiver, Transport},
};

/// Packets of each lane that may wait for the driver. More are dropped, which Raft repairs. The
/// senders' windows bound their bytes.
const PACKETS_WAITING_MAX: usize = 1024;

/// So little holds up nothing. Acknowledgements may travel behind it, which saves a write and a
/// read of the other socket, and its confirmation can wait for the next packet.
const FEW_BYTES: usize = 64 * 1024;

#[derive(Default)]
pub(super) struct Peers {
    /// What other drivers have said of themselves, and when.
    latest: VecMap<NodeName, (Moment, SenderReport)>,
    /// The highest version that any has had.
    pub(super) newest_roster: u64,
    /// With the link that each is for.
    queues: VecMap<NodeName, (Link, AppendQueue)>,
    taken: VecMap<NodeName, TakenAppends>,
}

/// The numbered packets that have come from one peer.
#[derive(Default)]
struct TakenAppends {
    at: Moment,
    last: u64,
    /// What this node's packets confirm. It stays behind `last` while the disk has no room.
    confirmed: u64,
    /// Taken since a packet last confirmed all.
    owed_bytes: usize,
}

impl Peers {
    /// Returns whether appends may now be able to leave for `sender`.
    pub(super) fn heard(&mut self, arrival: &Arrival, now: Moment) -> bool {
        let Arrival { sender, packet, lane, bytes } = arrival;
        self.newest_roster = self.newest_roster.max(packet.report.roster);
        // A report that has queued behind entries may be older than the last.
        if *lane == Lane::Probes {
            self.latest.insert(sender.clone(), (now, packet.report));
        }
        if packet.number != 0 {
            let taken = self.taken.entry(sender.clone()).or_default();
            taken.at = now;
            taken.last = packet.number;
            taken.owed_bytes += bytes;
        }
        self.queues.get_mut(sender).is_some_and(|(_, queue)| {
            queue.confirm(packet.confirmed, now);
            queue.is_waiting()
        })
    }

    /// Whether a packet of the probes' lane has come from `node` lately.
    pub(super) fn is_heard(&self, node: &NodeName, within: Duration, now: Moment) -> bool {
        self.latest.get(node).is_some_and(|(at, _)| now.since(*at) <= within)
    }

    pub(super) fn report(&self, node: &NodeName) -> SenderReport {
        self.latest.get(node).map(|(_, report)| *report).unwrap_or_default()
    }

    pub(super) fn all_delays(&self) -> impl Iterator<Item = Delays> {
        self.latest.values().map(|(_, report)| report.delays)
    }

    pub(super) fn forget_silent(&mut self, silence: Duration, now: Moment) {
        self.latest.retain(|_, (at, _)| now.since(*at) <= silence);
        self.taken.retain(|_, taken| now.since(taken.at) <= silence);
        self.queues.retain(|_, (link, _)| link.is_open());
    }

    pub(super) fn keep_appends_only_of(&mut self, leads: impl Fn(ShardId) -> bool) {
        self.queues.values_mut().for_each(|(_, queue)| queue.keep_only(&leads));
    }

    /// Confirms all that was taken. Peers that should hear of it at once are added to `outgoing`.
    pub(super) fn confirm_taken(&mut self, outgoing: &mut VecMap<NodeName, Packet>) {
        for (node, taken) in &mut self.taken {
            taken.confirmed = taken.last;
            if taken.owed_bytes >= FEW_BYTES {
                outgoing.entry(node.clone()).or_default();
            }
        }
    }

    /// Repeats the numbers that are overdue. A peer that has dropped the last packet of a window
    /// would otherwise never open it again.
    pub(super) fn repeat_numbers(&self, wait: Duration, report: SenderReport, now: Moment) {
        for (link, queue) in self.queues.values() {
            if let Some(number) = queue.overdue(wait, now) {
                try_send(link, &Packet { report, number, ..Packet::default() });
            }
        }
    }

    /// Sends what a round has for `node`, and the appends that its window has room for. What finds
    /// no link is dropped, which Raft repairs.
    pub(super) fn send(
        &mut self,
        transport: &Transport,
        node: &NodeName,
        mut packet: Packet,
        now: Moment,
    ) {
        let mut must_confirm = false;
        if let Some(taken) = self.taken.get_mut(node) {
            packet.confirmed = taken.confirmed;
            if taken.confirmed == taken.last {
                must_confirm = std::mem::take(&mut taken.owed_bytes) >= FEW_BYTES;
            }
        }
        let has_link = self.queues.get(node).is_some_and(|(link, _)| link.is_open());
        // Probes have it dialed too, so that it is there for the first entry.
        if !has_link
            && !packet.messages.is_empty()
            && let Some(link) = transport.link(node, Lane::Raft)
        {
            self.queues.insert(node.clone(), (link, AppendQueue::new(transport.env().random())));
        }
        let appends = packet.messages.extract_if(.., |(_, it)| it.is_append());
        match self.queues.get_mut(node).filter(|(link, _)| link.is_open()) {
            None => appends.for_each(drop),
            Some((link, queue)) => {
                appends.for_each(|(shard, append)| queue.push(shard, append));
                must_confirm &= !send_entries(link, queue, &mut packet, now);
            }
        }
        if (must_confirm || packet.has_content())
            && let Some(link) = transport.link(node, Lane::Probes)
        {
            try_send(&link, &packet);
        }
    }
}

/// Sends the appends that may leave. If little is then under way, the acknowledgements of `packet`
/// go with them, and the result is true.
fn send_entries(link: &Link, queue: &mut AppendQueue, packet: &mut Packet, now: Moment) -> bool {
    let mut entries = packet.without_content();
    entries.messages.reserve(queue.shards_waiting() + packet.messages.len());
    let mut has_acknowledged = false;
    loop {
        let number = queue.next_packet(now, &mut entries.messages);
        if queue.unconfirmed_bytes() < FEW_BYTES {
            let appends = entries.messages.len();
            entries.messages.extend(packet.messages.extract_if(.., |it| it.1.is_acknowledgement()));
            has_acknowledged |= entries.messages.len() > appends;
        }
        entries.number = number.unwrap_or(0);
        match number {
            // The window bounds these, so they need not fit in the link's own bounds.
            Some(_) => link.answer(LinkService::Raft, 0, frame::encode(&entries)),
            None if entries.has_content() => try_send(link, &entries),
            None => return has_acknowledged,
        }
        entries.messages.clear();
    }
}

fn try_send(link: &Link, packet: &Packet) {
    let _ = link.try_send(LinkService::Raft, 0, frame::encode(packet));
}

/// A packet that has come from a peer.
pub(in crate::shard) struct Arrival {
    pub(super) sender: NodeName,
    pub(in crate::shard) packet: Packet,
    lane: Lane,
    pub(super) bytes: usize,
}

/// One queue for each lane, so that entries neither delay probes nor take their places.
pub(in crate::shard) struct Arrivals {
    pub(in crate::shard) probes: mpsc::Receiver<Arrival>,
    pub(super) entries: mpsc::Receiver<Arrival>,
}

struct PacketReceiver {
    probes: mpsc::Sender<Arrival>,
    entries: mpsc::Sender<Arrival>,
}

impl Receiver for PacketReceiver {
    fn message(&self, link: &Link, payload: Bytes) -> Result<(), codec::Error> {
        let lane = link.lane();
        let queue = if lane == Lane::Probes { &self.probes } else { &self.entries };
        let sender = link.peer().name.clone();
        let packet = frame::decode(&payload)?;
        let _ = queue.try_send(Arrival { sender, packet, lane, bytes: payload.len() });
        Ok(())
    }
}

impl Arrivals {
    pub(in crate::shard) fn serve(transport: &Transport) -> Self {
        let (to_probes, probes) = mpsc::channel(PACKETS_WAITING_MAX);
        let (to_entries, entries) = mpsc::channel(PACKETS_WAITING_MAX);
        let receiver = PacketReceiver { probes: to_probes, entries: to_entries };
        transport.serve(LinkService::Raft, Arc::new(receiver));
        Self { probes, entries }
    }
}
