//! Sends and receives the drivers' packets, and remembers what each says of its sender.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::sync::mpsc;

use crate::{
    codec::{self, frame},
    collections::VecMap,
    env::Moment,
    ids::NodeName,
    shard::wire::{Delays, Packet},
    transport::{Lane, Link, LinkService, Receiver, Transport},
};

/// Packets that may wait for the driver. More are dropped, which Raft repairs.
const PACKETS_WAITING_MAX: usize = 1024;

/// A round's packet is cut into pieces of about this size.
const PACKET_BYTES: usize = 256 * 1024;

/// Two flows of a link, so that probes, votes and answers pass the entries that wait in its queue.
const APPENDS: u64 = 0;
const URGENT: u64 = 1;

/// What other drivers have said of themselves.
#[derive(Default)]
pub(super) struct Peers {
    latest: VecMap<NodeName, PeerReport>,
    /// The highest version that any has had.
    pub(super) newest_roster: u64,
}

struct PeerReport {
    at: Moment,
    leaving: bool,
    delays: Delays,
}

impl Peers {
    pub(super) fn heard(&mut self, sender: &NodeName, packet: &Packet, now: Moment) {
        self.newest_roster = self.newest_roster.max(packet.roster);
        let heard = PeerReport { at: now, leaving: packet.leaving, delays: packet.delays };
        self.latest.insert(sender.clone(), heard);
    }

    pub(super) fn is_leaving(&self, node: &NodeName) -> bool {
        self.latest.get(node).is_some_and(|heard| heard.leaving)
    }

    pub(super) fn delays(&self, node: &NodeName) -> Delays {
        self.latest.get(node).map(|heard| heard.delays).unwrap_or_default()
    }

    pub(super) fn all_delays(&self) -> impl Iterator<Item = Delays> {
        self.latest.values().map(|heard| heard.delays)
    }

    pub(super) fn forget_silent(&mut self, silence: Duration, now: Moment) {
        self.latest.retain(|_, heard| now.since(heard.at) <= silence);
    }
}

struct PacketReceiver(mpsc::Sender<(NodeName, Packet)>);

impl Receiver for PacketReceiver {
    fn message(&self, link: &Link, payload: Bytes) -> Result<(), codec::Error> {
        let _ = self.0.try_send((link.peer().name.clone(), frame::decode(&payload)?));
        Ok(())
    }
}

pub(in crate::shard) fn incoming_packets(
    transport: &Transport,
) -> mpsc::Receiver<(NodeName, Packet)> {
    let (sender, packets) = mpsc::channel(PACKETS_WAITING_MAX);
    transport.serve(LinkService::Raft, Arc::new(PacketReceiver(sender)));
    packets
}

/// What finds no room on the link is dropped, which Raft repairs.
pub(super) fn send(transport: &Transport, node: &NodeName, mut packet: Packet) {
    let Some(link) = transport.link(node, Lane::Raft) else { return };
    let send =
        |flow, it: &Packet| link.try_send(LinkService::Raft, flow, frame::encode(it)).is_ok();
    let messages = packet.messages.extract_if(.., |(_, it)| it.is_append()).collect();
    let mut appends = packet.with_only(messages);
    while !appends.messages.is_empty() && send(APPENDS, &appends.split_off_front(PACKET_BYTES)) {}
    if !(packet.messages.is_empty() && packet.missing.is_empty() && packet.claims.is_empty()) {
        send(URGENT, &packet);
    }
}
