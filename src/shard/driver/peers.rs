//! The driver's side of the transport.

use std::{collections::BTreeSet, sync::Arc};

use bytes::Bytes;
use tokio::sync::mpsc;

use super::Driver;
use crate::{
    codec::{self, frame},
    env::Moment,
    ids::NodeName,
    shard::wire::Packet,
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
    pub(super) leaving: BTreeSet<NodeName>,
    pub(super) newest_roster: u64,
}

impl Peers {
    pub(super) fn heard(&mut self, sender: &NodeName, packet: &Packet) {
        self.newest_roster = self.newest_roster.max(packet.roster);
        if packet.leaving {
            self.leaving.insert(sender.clone());
        } else {
            self.leaving.remove(sender);
        }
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
                let packet = Packet { leaving, roster, ..packet };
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
