//! Turns what raft-rs has ready into writes and messages, in the order that keeps Raft safe.

use protobuf::Message as _;
use raft::eraftpb::{ConfChangeV2, Entry, EntryType, Message, MessageType, Snapshot};

use super::Replica;
use crate::{
    codec::{self, cbor::Record},
    env::Moment,
    ids::{NodeName, ShardId},
    shard::{
        Error,
        effects::{Effects, LogRead, UnsyncedReady, WriteReceipt},
        layout::{HardState, Position, Progress, ShardRecord, Slot},
        lease::LeaseContext,
        members::Peer,
        snapshot::SnapshotHead,
        state,
        wire::RaftMessage,
    },
    storage::Batch,
};

/// A log that is kept for a silent replica is halved when it passes this. A replica that is further behind gets a snapshot.
const LOG_BYTES: usize = 512 * 1024;

/// Applied entries wait for the store only up to this. So busy shards take turns, and no round
/// waits while the store sorts what all of them have done since the last probe.
const UNSTORED_BYTES_MAX: usize = 6 * 1024;

/// The room for so many messages is kept from one ready to the next.
const KEPT_MESSAGES_MAX: usize = 8;

/// Room for a packet under load, which would otherwise be moved several times as it grows.
const FIRST_MESSAGES: usize = 32;

impl Replica {
    /// Takes one ready, if there is one.
    pub(in crate::shard) fn collect(
        &mut self,
        now: Moment,
        leases: &LeaseContext,
        effects: &mut Effects,
    ) -> Result<(), Error> {
        self.flush_proposals();
        for indexes in self.raft.mut_store().start_reads() {
            effects.log_reads.push(LogRead { shard: self.shard, replica: self.id(), indexes });
        }
        if !self.raft.has_ready() {
            self.store(None, effects);
            self.release_room(now);
            return Ok(());
        }
        let mut ready = self.raft.ready();
        // A leader replicates while it syncs.
        let mut messages = ready.take_messages();
        self.send(messages.drain(..), effects);
        if !ready.snapshot().is_empty() {
            self.switch_to(ready.snapshot(), effects);
        }
        if let Some(first) = ready.entries().first() {
            assert!(first.index > self.progress.commit, "a committed entry would be replaced");
        }
        if let Some(hard) = ready.hs() {
            assert!(hard.term >= self.progress.term, "the term fell");
            assert!(hard.commit >= self.progress.commit, "the commit index fell");
            self.progress.term = hard.term;
            self.progress.vote = hard.vote;
            self.progress.commit = hard.commit;
        }
        // A replica that restarts with a change of members in its log must know that the one before
        // has committed. Otherwise it could win an election among voters that are two changes old.
        self.must_store |= ready.entries().iter().any(|it| it.entry_type != EntryType::EntryNormal);
        self.raft.mut_store().append(ready.take_entries(), &mut effects.round.batch);
        let must_sync = ready.must_sync();
        #[cfg(test)]
        let must_sync =
            must_sync && !crate::env::sabotage::is_off(crate::env::sabotage::Guard::Sync);
        if must_sync {
            effects.round.batch.require_sync();
        }

        let number = ready.number();
        let must_wait = ready.must_sync() || self.unsynced > 0;
        // A probe's answer promises only to withhold votes for a while, which a node that restarts
        // does anyway. So it need not wait for the disk, and a slow sync costs no lease.
        let is_prompt =
            |it: &mut Message| !must_wait || it.msg_type == MessageType::MsgHeartbeatResponse;
        let mut persisted = ready.take_persisted_messages();
        self.send(persisted.extract_if(.., is_prompt), effects);
        let held = persisted.drain(..).map(RaftMessage::from).collect();
        // raft-rs would allocate room for its next messages, which is too large to be quick.
        let room = if messages.capacity() > 0 { messages } else { persisted };
        if self.raft.raft.msgs.is_empty() && room.capacity() <= KEPT_MESSAGES_MAX {
            self.raft.raft.msgs = room;
        }
        let committed = ready.take_committed_entries();
        let confirmed = ready.take_read_states();
        self.raft.advance_append_async(ready);
        if must_wait {
            self.unsynced += 1;
        } else {
            self.raft.on_persist_ready(number);
        }

        for entry in &committed {
            self.apply(entry)?;
        }
        // Its log can hold a change that a predecessor proposed, and that takes its vote away.
        // raft-rs would let it lead on, and even remove itself.
        if self.is_leader() && !self.raft.raft.promotable() {
            self.step_down(now, effects);
        }
        self.report_applied();
        self.compact(now, effects);
        let last_index = self.raft.store().last().index;
        let Progress { compacted, applied, commit, .. } = self.progress;
        let marks = [compacted.index, applied.index, commit, last_index];
        assert!(marks.is_sorted(), "compacted, applied, committed and last are {marks:?}");
        self.store(
            must_wait.then(|| UnsyncedReady { number, last_index, messages: held }),
            effects,
        );
        self.follow_up_as_leader(&confirmed, now, leases, effects);
        self.release_room(now);
        if self.raft.has_ready() {
            effects.touched.insert(self.shard);
        }
        Ok(())
    }

    /// Hands the store the progress and the data that goes with it, if they can wait no longer.
    fn store(&mut self, unsynced: Option<UnsyncedReady>, effects: &mut Effects) {
        let round = &mut effects.round;
        let before = self.stored;
        let hard_state = HardState::from(self.progress);
        let is_urgent = std::mem::take(&mut self.must_store)
            || (hard_state.term, hard_state.vote) != (self.logged.term, self.logged.vote)
            || self.shard == ShardId::CONTROL;
        if is_urgent && hard_state != self.logged {
            hard_state.write(self.shard, &mut round.batch);
            self.logged = hard_state;
        }
        let is_due = is_urgent
            || self.unstored.bytes() > UNSTORED_BYTES_MAX
            || self.leading.as_ref().is_some_and(|leading| !leading.settling.is_empty());
        if is_due && (Progress { compacted: before.compacted, ..self.progress }) != before {
            self.progress.write(self.shard, &mut self.unstored);
            let unstored = std::mem::take(&mut self.unstored);
            // A start reads the roster before any entry is applied again.
            round.batch.append(match self.shard {
                ShardId::CONTROL => unstored,
                _ => unstored.unlogged(),
            });
            self.stored = self.progress;
        }
        if unsynced.is_some() || self.stored.applied != before.applied {
            let applied = self.stored.applied.index;
            round.receipts.push(WriteReceipt {
                shard: self.shard,
                replica: self.id(),
                applied,
                unsynced,
            });
        }
    }

    /// Returns whether more of the shard's data has become visible.
    pub(in crate::shard) fn written(
        &mut self,
        receipt: WriteReceipt,
        now: Moment,
        effects: &mut Effects,
    ) -> bool {
        if let Some(UnsyncedReady { number, last_index, messages }) = receipt.unsynced {
            self.synced = last_index;
            self.unsynced -= 1;
            self.raft.on_persist_ready(number);
            self.report_applied();
            if messages.iter().any(RaftMessage::is_vote) {
                self.timers.vote_synced(now);
            }
            messages.into_iter().for_each(|message| self.post(message, effects));
            effects.touched.insert(self.shard);
        }
        assert!(receipt.applied >= self.visible, "rounds were written out of order");
        let advanced = receipt.applied > self.visible;
        self.visible = receipt.applied;
        self.lag.reached(self.visible, now);
        if let Some(leading) = &mut self.leading {
            leading.wake_readers(self.visible);
        }
        advanced
    }

    /// Offers raft-rs a snapshot whose data is in `slot`. Returns whether it took it.
    pub(in crate::shard) fn install(
        &mut self,
        head: SnapshotHead,
        slot: Slot,
        sender: &NodeName,
        now: Moment,
        effects: &mut Effects,
    ) -> bool {
        debug_assert!(self.staged.is_none(), "the driver collects after every install");
        let mut message = Message {
            msg_type: MessageType::MsgSnapshot,
            to: self.id().0,
            from: head.leader.0,
            // What is committed stays so, and a long snapshot may arrive many terms later.
            term: head.term.0.max(self.raft.raft.term),
            ..Message::default()
        };
        let metadata = message.mut_snapshot().mut_metadata();
        metadata.index = head.position.index;
        metadata.term = head.position.term;
        metadata.set_conf_state(head.members.to_conf_state());
        self.receive(message, sender, now, effects);
        self.staged = self.raft.snap().map(|_| (slot, head.members));
        if self.staged.is_some() {
            self.term_starts = head.term_starts;
            self.term_starts.write(self.shard, &mut effects.round.batch);
        }
        self.staged.is_some()
    }

    fn switch_to(&mut self, snapshot: &Snapshot, effects: &mut Effects) {
        let (slot, members) = self.staged.take().expect("snapshots come only through `install`");
        let metadata = snapshot.get_metadata();
        let position = Position { index: metadata.index, term: metadata.term };
        self.raft.mut_store().reset(position, &mut effects.round.batch);
        self.progress.applied = position;
        self.progress.compacted = position;
        self.unstored = Batch::default();
        self.must_store = true;
        self.free_slot(effects);
        self.descriptor.slot = slot;
        self.descriptor.members = members;
        self.descriptor.write(self.shard, &mut effects.round.batch);
        // Logged, unlike all progress by entries, since it cannot be made again from those.
        let commit = position.index;
        Progress { commit, ..self.progress }.write(self.shard, &mut effects.round.batch);
    }

    fn apply(&mut self, entry: &Entry) -> Result<(), Error> {
        assert_eq!(entry.index, self.progress.applied.index + 1, "an entry would be skipped");
        if entry.term != self.progress.applied.term {
            self.term_starts.push(Position::of(entry));
            self.term_starts.write(self.shard, &mut self.unstored);
        }
        if entry.entry_type == EntryType::EntryNormal {
            state::apply(&entry.data, self.descriptor.slot, &mut self.unstored)?;
        } else {
            let change = ConfChangeV2::parse_from_bytes(&entry.data).map_err(codec::Error::new)?;
            let added = (!entry.context.is_empty()).then(|| Peer::from_record(&entry.context));
            let state = self.raft.apply_conf_change(&change)?;
            self.descriptor.members.update(&state, added.transpose()?);
            self.must_store = true;
            self.descriptor.write(self.shard, &mut self.unstored);
        }
        self.progress.applied = Position::of(entry);
        Ok(())
    }

    /// raft-rs counts a snapshot as applied only once it is on disk.
    fn report_applied(&mut self) {
        let applied = self.progress.applied.index;
        let log = &self.raft.raft.raft_log;
        if log.applied < applied && applied <= log.persisted {
            self.raft.advance_apply_to(applied);
        }
    }

    fn compact(&mut self, now: Moment, effects: &mut Effects) {
        let batch = &mut effects.round.batch;
        // What every replica has is of no more use. Dropped soon, its memory is used again while the
        // processor's cache still has it.
        if self.visible.min(self.replicated) > self.progress.compacted.index {
            let index = self.visible.min(self.replicated);
            let index = self.oldest_needed_after_snapshots().map_or(index, |it| it.min(index));
            self.raft.mut_store().compact(index, 0, batch);
        }
        if self.raft.store().bytes() > LOG_BYTES {
            let followers = self.raft.store().is_short().then(|| self.oldest_needed(now));
            let needed =
                followers.flatten().into_iter().chain(self.oldest_needed_after_snapshots());
            let index = needed.fold(self.visible, u64::min);
            let log = self.raft.mut_store();
            log.compact(index, LOG_BYTES / 2, batch);
            log.evict(self.visible);
        }
        self.progress.compacted = self.raft.store().compacted();
    }

    pub(super) fn send(&self, messages: impl IntoIterator<Item = Message>, effects: &mut Effects) {
        for mut message in messages {
            if message.msg_type == MessageType::MsgHeartbeat {
                // raft-rs leaves these fields unused, and caps `commit` at what the receiver has.
                // They tell the receiver how far behind it is, whether it has lost entries, and which
                // entries all replicas have.
                message.index = self.raft.raft.raft_log.committed;
                message.log_term = self.raft.raft.raft_log.term(message.commit).unwrap_or(0);
                message.reject_hint = self.replicated;
                // The term again, if the lease vouches that no later commit exists.
                message.commit_term = if self.holds_lease() { message.term } else { 0 };
            }
            self.post(message.into(), effects);
        }
    }

    fn post(&self, message: RaftMessage, effects: &mut Effects) {
        assert!(
            message.acknowledged_in(self.raft.raft.term) <= Some(self.synced),
            "an entry would be acknowledged before it is durable"
        );
        let member = self.descriptor.members.peers.get(&message.to).map(|peer| &peer.node);
        let Effects { senders, outgoing, .. } = effects;
        let Some(node) = member.or_else(|| senders.get(&(self.shard, message.to))) else { return };
        let packet = match outgoing.get_mut(node) {
            Some(packet) => packet,
            None => outgoing.entry(node.clone()).or_default(),
        };
        if packet.messages.is_empty() {
            packet.messages.reserve(FIRST_MESSAGES);
        }
        packet.messages.push((self.shard, message));
    }
}
