//! A node's copy of one shard's cache, as leader or as replica. It does no I/O.
//!
//! A copy is always complete: it is the leader's table as of its version. A refill is staged
//! beside it and replaces it only when whole.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    Version,
    claims::{ClaimId, LoadClaims, LoadOutcome},
    invalidations::Invalidation,
    node_set::NodeSet,
    table::{Item, Table, weight},
    value::Value,
    wire::{Append, BATCH_BYTES, Refill},
};
use crate::{
    collections::VecMap,
    ids::{NodeName, ShardId, Term},
};

/// Changes kept for replicas that lag. One that is further behind is refilled.
const BACKLOG_BYTES_MAX: usize = 2 * 1024 * 1024;

#[derive(Default)]
pub(super) struct ShardCopy {
    /// Shared with the shard's actors, which read it without this copy's lock.
    pub(super) table: Arc<Table>,
    /// Of the last change in the table. `None` if this node has no copy.
    pub(super) version: Option<Version>,
    /// Leaders of earlier terms are no longer listened to.
    promised: Option<Term>,
    /// When a leader last sent or asked for anything of this copy.
    touched: Option<Instant>,
    staged: Option<StagedRefill>,
    pub(super) lead: Option<LeaderState>,
    pub(super) evictions: u64,
}

/// The batches of a refill that have come so far.
struct StagedRefill {
    version: Version,
    batches: u64,
    table: Table,
}

/// What a copy has in addition while this node leads the shard.
pub(super) struct LeaderState {
    /// The first version of this term. It names the same table as `adopted`, the version that the
    /// copy had before.
    start: Version,
    adopted: Option<Version>,
    /// The changes that led up to the copy's version.
    backlog: VecDeque<(Arc<str>, Option<Item>)>,
    backlog_bytes: usize,
    pub(super) replicas: VecMap<NodeName, ReplicaProgress>,
    /// The lead is being handed over, and takes no more operations.
    pub(super) sealed: bool,
    pub(super) claims: LoadClaims,
    /// For near caches. Whoever has changed the copy passes them on.
    pub(super) invalidations: Vec<Invalidation>,
}

/// What a leader knows of a replica's copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ReplicaProgress {
    Unknown,
    Has(Option<Version>),
}

fn change_weight((key, item): &(Arc<str>, Option<Item>)) -> usize {
    weight(key, item.as_ref().map_or(&[], |item| item.value.stored()))
}

impl LeaderState {
    /// Ends a claim to load, and says whether it still stood.
    pub(super) fn release(
        &mut self,
        key: &Arc<str>,
        claim_id: ClaimId,
        outcome: Option<LoadOutcome>,
        now: Instant,
    ) -> bool {
        let waiters = self.claims.release(key, claim_id, outcome, now);
        waiters.map(|waiters| self.notify(key, waiters)).is_some()
    }

    fn notify(&mut self, key: &Arc<str>, subscribers: NodeSet) {
        if subscribers != NodeSet::NONE {
            self.invalidations.push((key.clone(), subscribers));
        }
    }

    fn log(&mut self, key: Arc<str>, item: Option<Item>) {
        let change = (key, item);
        self.backlog_bytes += change_weight(&change);
        self.backlog.push_back(change);
        self.trim(usize::MAX);
    }

    /// How many changes a replica lacks, if the backlog has them all.
    fn lag(&self, theirs: Option<Version>, ours: Version) -> Option<usize> {
        let theirs = if theirs == self.adopted { self.start } else { theirs? };
        let lag =
            ours.sequence.checked_sub(theirs.sequence).filter(|_| theirs.term == ours.term)?;
        usize::try_from(lag).ok().filter(|lag| *lag <= self.backlog.len())
    }

    fn trim(&mut self, keep: usize) {
        while self.backlog.len() > keep
            || (self.backlog_bytes > BACKLOG_BYTES_MAX && self.backlog.len() > 1)
        {
            self.backlog_bytes -= self.backlog.pop_front().as_ref().map_or(0, change_weight);
        }
    }
}

impl ShardCopy {
    /// Returns whether a leader of `term` is listened to, and from now on refuses earlier ones.
    pub(super) fn promise(&mut self, term: Term, now: Instant) -> bool {
        if Some(term) > self.promised {
            self.promised = Some(term);
            self.lead = None;
            self.staged = None;
        }
        self.touched = Some(now);
        Some(term) == self.promised
    }

    /// Begins a term on whatever copy this node has by now.
    pub(super) fn start_lead(&mut self, term: Term, now: Instant) -> bool {
        let is_current = self.promise(term, now);
        if is_current {
            let start = Version { term, sequence: 0 };
            self.lead = Some(LeaderState {
                start,
                adopted: self.version.replace(start),
                backlog: VecDeque::new(),
                backlog_bytes: 0,
                replicas: VecMap::new(),
                sealed: false,
                claims: LoadClaims::new(term),
                invalidations: Vec::new(),
            });
        }
        is_current
    }

    /// The lead, if it is of `term`.
    pub(super) fn lead_of(&mut self, term: Term) -> Option<&mut LeaderState> {
        self.lead.as_mut().filter(|lead| lead.start.term == term)
    }

    /// The leader's write. It evicts until the table fits in `budget`, and ends any claim to load
    /// the key.
    pub(super) fn write(
        &mut self,
        key: Arc<str>,
        value: Option<(Value, Option<Duration>)>,
        budget: usize,
        now: Instant,
    ) -> Option<Version> {
        let lead = self.lead.as_mut()?;
        let waiters = lead.claims.cancel(&key);
        lead.notify(&key, waiters);
        if let Some((value, _)) = &value {
            // The old value stays readable until it is replaced, but is not made room for.
            let room = budget.saturating_sub(weight(&key, value.stored()));
            let is_over =
                |table: &Table| table.bytes() > room && table.bytes() - table.touch(&key) > room;
            self.evict_while(is_over, now);
        }
        self.record(key, |version| value.map(|(value, ttl)| Item::new(value, version, ttl, now)))
    }

    /// The leader has tried to compress a value. The entry keeps its version, so near caches are
    /// not told. `None` if this node does not lead.
    pub(super) fn replace_encoding(
        &mut self,
        key: Arc<str>,
        of: Version,
        value: Value,
    ) -> Option<()> {
        let lead = self.lead.as_mut()?;
        let version = self.version.as_mut()?;
        let has_shrunk = value.saved_bytes() > 0;
        if let Some(item) = self.table.replace_encoding(&key, of, value).filter(|_| has_shrunk) {
            version.sequence += 1;
            lead.log(key, Some(item));
        }
        Some(())
    }

    pub(super) fn evict(&mut self, budget: usize, now: Instant) {
        self.evict_while(|table| table.bytes() > budget, now);
    }

    /// The expired go first, and then the least recently used.
    fn evict_while(&mut self, is_over: impl Fn(&Table) -> bool, now: Instant) {
        if !is_over(&self.table) {
            return;
        }
        self.table.drop_expired(now);
        while is_over(&self.table)
            && let Some(key) = self.table.least_recently_used()
        {
            self.evictions += 1;
            if self.record(key.clone(), |_| None).is_none() {
                self.table.set(key, None);
            }
        }
    }

    fn record(
        &mut self,
        key: Arc<str>,
        item: impl FnOnce(Version) -> Option<Item>,
    ) -> Option<Version> {
        let lead = self.lead.as_mut()?;
        let version = self.version.as_mut()?;
        version.sequence += 1;
        let item = item(*version);
        let subscribers = self.table.set(key.clone(), item.clone());
        lead.notify(&key, subscribers);
        lead.log(key, item);
        Some(*version)
    }

    /// How many changes `node` lacks. `None` if that is unknown, or it needs a refill.
    pub(super) fn lag(&self, node: &NodeName) -> Option<usize> {
        let lead = self.lead.as_ref()?;
        let ReplicaProgress::Has(theirs) = *lead.replicas.get(node)? else { return None };
        lead.lag(theirs, self.version?)
    }

    /// What to send `node` next. `None` if it needs a refill.
    pub(super) fn append_for(
        &self,
        shard: ShardId,
        node: &NodeName,
        now: Instant,
    ) -> Option<Append> {
        let lead = self.lead.as_ref()?;
        let ours = self.version?;
        // An append without changes asks what the replica has.
        let lag = if lead.replicas.get(node) == Some(&ReplicaProgress::Unknown) {
            0
        } else {
            self.lag(node)?
        };
        let mut bytes = 0;
        let changes = lead.backlog.range(lead.backlog.len() - lag..).take_while(|change| {
            let has_room = bytes < BATCH_BYTES;
            bytes += change_weight(change);
            has_room
        });
        Some(Append {
            shard,
            after: Version { sequence: ours.sequence - lag as u64, ..ours },
            adopted: lead.adopted,
            changes: changes
                .map(|(key, item)| (key.clone(), item.as_ref().map(|it| it.to_wire(now))))
                .collect(),
        })
    }

    /// Notes a replica's answer, and lets go of the changes that every replica has.
    pub(super) fn note_progress(&mut self, term: Term, node: &NodeName, known: ReplicaProgress) {
        if let Some(entry) = self.lead_of(term).and_then(|lead| lead.replicas.get_mut(node)) {
            *entry = known;
        }
        self.trim_backlog();
    }

    pub(super) fn trim_backlog(&mut self) {
        let replicas = self.lead.iter().flat_map(|lead| lead.replicas.keys());
        let keep = replicas.map(|node| self.lag(node).unwrap_or(usize::MAX)).max();
        if let Some(lead) = &mut self.lead {
            lead.trim(keep.unwrap_or(0));
        }
    }

    /// A replica's side of an append: taken only if it follows on from this copy.
    pub(super) fn append(&mut self, append: Append, now: Instant) {
        let starts_here = append.after.sequence == 0 && self.version == append.adopted;
        if self.promise(append.after.term, now)
            && self.lead.is_none()
            && (starts_here || self.version == Some(append.after))
        {
            let sequence = append.after.sequence + append.changes.len() as u64;
            self.version = Some(Version { sequence, ..append.after });
            for (key, item) in append.changes {
                self.table.set(key, item.map(|item| item.into_item(now)));
            }
        }
    }

    /// Takes one batch of a whole copy. Returns whether it fitted.
    pub(super) fn refill(&mut self, batch: Refill, now: Instant) -> bool {
        if !self.promise(batch.term, now) || self.lead.is_some() {
            return false;
        }
        if batch.number == 0 {
            self.staged =
                Some(StagedRefill { version: batch.version, batches: 0, table: Table::default() });
        }
        let follows =
            |it: &&mut StagedRefill| (it.version, it.batches) == (batch.version, batch.number);
        let Some(staged) = self.staged.as_mut().filter(follows) else { return false };
        staged.batches += 1;
        for (key, item) in batch.items {
            staged.table.set(key, Some(item.into_item(now)));
        }
        // A batch that was long on its way must not set the copy back.
        if let Some(whole) =
            self.staged.take_if(|_| batch.is_last).filter(|it| Some(it.version) > self.version)
        {
            self.table = Arc::new(whole.table);
            self.version = Some(whole.version);
        }
        true
    }

    /// Drops the copy if no leader has touched it in `span`.
    pub(super) fn drop_if_unused(&mut self, span: Duration, now: Instant) {
        if self.lead.is_none() && self.touched.take_if(|at| now - *at >= span).is_some() {
            self.table = Arc::default();
            self.version = None;
            self.staged = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARD: ShardId = ShardId(0);

    fn node() -> NodeName {
        "b".parse().unwrap()
    }

    fn leading(mut copy: ShardCopy, term: u64) -> ShardCopy {
        assert!(copy.start_lead(Term(term), Instant::now()));
        copy.lead.as_mut().unwrap().replicas.insert(node(), ReplicaProgress::Unknown);
        copy
    }

    fn set(leader: &mut ShardCopy, key: &str, bytes: usize) -> Version {
        let value = Some((Value::plain(vec![0; bytes].into()), None));
        leader.write(key.into(), value, usize::MAX, Instant::now()).unwrap()
    }

    /// Returns false if the replica needs a refill.
    fn replicate(leader: &mut ShardCopy, replica: &mut ShardCopy) -> bool {
        while leader.lag(&node()) != Some(0) {
            let Some(append) = leader.append_for(SHARD, &node(), Instant::now()) else {
                return false;
            };
            let term = append.after.term;
            replica.append(append, Instant::now());
            leader.note_progress(term, &node(), ReplicaProgress::Has(replica.version));
        }
        true
    }

    #[test]
    fn a_replica_that_has_the_adopted_copy_needs_no_refill() {
        let mut first = leading(ShardCopy::default(), 1);
        let mut second = ShardCopy::default();
        let old = set(&mut first, "a", 1);
        assert!(replicate(&mut first, &mut second));
        let mut second = leading(second, 2);
        assert!(set(&mut second, "b", 1) > old);
        assert!(replicate(&mut second, &mut first));
        assert_eq!((first.table.len(), first.version), (2, second.version));
    }

    #[test]
    fn a_replica_with_writes_that_the_new_leader_lacks_is_refilled() {
        let mut first = leading(ShardCopy::default(), 1);
        set(&mut first, "lost", 1);
        assert!(!replicate(&mut leading(ShardCopy::default(), 2), &mut first));
    }

    #[test]
    fn the_expired_go_before_the_least_recently_used_and_an_overwrite_evicts_nothing() {
        let mut leader = leading(ShardCopy::default(), 1);
        let now = Instant::now();
        let three = 3 * weight("a", b"v");
        let second = Duration::from_secs(1);
        let mut write = |key: &str, ttl, at| {
            leader.write(key.into(), Some((Value::plain("v".into()), ttl)), three, at);
            leader.table.items().into_iter().map(|(key, _)| key.to_string()).collect::<String>()
        };
        write("a", None, now);
        write("b", None, now);
        assert_eq!(write("c", Some(second), now), "abc");
        assert_eq!(write("a", None, now), "bca");
        assert_eq!(write("d", None, now + second), "bad");
        assert_eq!(write("e", None, now + second), "ade");
    }

    #[test]
    fn the_backlog_is_bounded() {
        let mut leader = leading(ShardCopy::default(), 1);
        (0..40).for_each(|_| _ = set(&mut leader, "a", 100_000));
        assert!(leader.lead.as_ref().unwrap().backlog_bytes <= BACKLOG_BYTES_MAX);
        assert!(!replicate(&mut leader, &mut ShardCopy::default()));
    }

    #[test]
    fn a_deposed_leader_cannot_change_a_copy_that_its_successor_has_asked_about() {
        let mut old = leading(ShardCopy::default(), 1);
        let mut replica = ShardCopy::default();
        assert!(replicate(&mut old, &mut replica));
        replica.promise(Term(2), Instant::now());
        set(&mut old, "late", 1);
        replica.append(old.append_for(SHARD, &node(), Instant::now()).unwrap(), Instant::now());
        assert_eq!(replica.table.len(), 0);
    }
}
