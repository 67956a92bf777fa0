//! The driver's side of the transport.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::sync::mpsc;

use super::Driver;
use crate::{
    codec::{self, frame},
    env::Moment,
    ids::NodeName,
    shard::wire::{Delays, Packet},
    transport::{Lane, Link, Receiver, Service, Transport},
};

/// Packets that may wait for the driver. More are dropped, which Raft repairs.
const INBOX_MAX: usize = 1024;

/// A round's packet is cut into pieces of about this size.
const PACKET_BYTES: usize = 256 * 1024;

/// The flows of a link. Probes, votes and answers pass the entries that wait in its queue.
const APPENDS: u64 = 0;
const PROMPT: u64 = 1;

/// What other drivers have said of themselves.
#[derive(Default)]
pub(super) struct Peers {
    latest: BTreeMap<NodeName, Heard>,
    pub(super) newest_roster: u64,
}

struct Heard {
    at: Moment,
    leaving: bool,
    delays: Delays,
}

impl Peers {
    pub(super) fn heard(&mut self, sender: &NodeName, packet: &Packet, now: Moment) {
        self.newest_roster = self.newest_roster.max(packet.roster);
        let heard = Heard { at: now, leaving: packet.leaving, delays: packet.delays };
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

struct Inbox(mpsc::Sender<(NodeName, Packet)>);

impl Receiver for Inbox {
    fn message(&self, link: &Link, payload: Bytes) -> Result<(), codec::Error> {
        let _ = self.0.try_send((link.peer().name.clone(), frame::decode(&payload)?));
        Ok(())
    }
}

pub(in crate::shard) fn serve(transport: &Transport) -> mpsc::Receiver<(NodeName, Packet)> {
    let (inbox, packets) = mpsc::channel(INBOX_MAX);
    transport.serve(Service::Raft, Arc::new(Inbox(inbox)));
    packets
}

impl Driver {
    pub(super) fn send_packets(&mut self, now: Moment) {
        let leaving = self.is_leaving() || self.is_stalled(now) || !self.shards.is_cleared();
        let roster = self.roster_version();
        for (node, mut rest) in std::mem::take(&mut self.effects.outgoing) {
            let Some(link) = self.shards.0.transport.link(&node, Lane::Raft) else { continue };
            let appends = rest.messages.extract_if(.., |(_, it)| it.is_append()).collect();
            let mut appends = Packet { messages: appends, ..Packet::default() };
            let send = |flow, packet| {
                let packet = Packet { leaving, roster, delays: self.delays, ..packet };
                link.try_send(Service::Raft, flow, frame::encode(&packet)).is_ok()
            };
            while !appends.messages.is_empty()
                && send(APPENDS, appends.split_off_front(PACKET_BYTES))
            {}
            if !(rest.messages.is_empty() && rest.missing.is_empty() && rest.claims.is_empty()) {
                send(PROMPT, rest);
            }
        }
    }
}
