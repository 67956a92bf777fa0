//! Decides when a node polls one partition of a queue, and what it reports and asks for. Time is
//! an argument.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use tokio::{sync::oneshot, time::Instant};

use super::{
    Heartbeat,
    wire::{AttemptId, AttemptOutcome},
};
use crate::actor::Backoff;

/// Jobs that one poll asks for. It is below [`REPORTS_MAX`], so reports cannot pile up.
const WANT_MAX: usize = 128;

/// Reports in one poll. Each can have a kilobyte of text.
const REPORTS_MAX: usize = 256;

/// A poll gets no further report once it has this many bytes of results.
const RESULT_BYTES: usize = 1024 * 1024;

/// Heartbeats in one poll. Each can have four kilobytes of details.
const BEATS_MAX: usize = 1024;

/// Workers wait this long for one partition. After that they take what comes first.
const POLL_OVERDUE_AFTER: Duration = Duration::from_millis(500);

pub(super) struct Poller {
    /// Its ready jobs, as last heard.
    backlog: u64,
    pub(super) running: BTreeMap<AttemptId, RunningAttempt>,
    /// Each stays until a poll that carried it has been answered.
    pub(super) reports: VecDeque<(AttemptId, AttemptOutcome)>,
    /// Heartbeats' details. They too stay until a poll that carried them has been answered.
    pub(super) beats: BTreeMap<AttemptId, Bytes>,
    /// Workers that have returned a result, and are kept for the jobs that it may lead to. Those
    /// are then granted in the entry that records the result.
    pub(super) spare: usize,
    poll: Option<PollInFlight>,
    /// Polls in a row that failed. Any of them may have been granted jobs, which the next frees.
    failures: u32,
    /// When to renew the lease, or after a failure to try again.
    next_poll: Instant,
    /// When the last poll that was answered began. The lease began no earlier.
    renewed: Instant,
}

pub(super) struct RunningAttempt {
    /// When to look at it again.
    pub(super) deadline: Instant,
    pub(super) ends_at: Instant,
    pub(super) heartbeat: Option<Arc<Heartbeat>>,
    /// The longest time between its heartbeats.
    pub(super) silence: Option<Duration>,
    /// Dropping it cancels the attempt.
    pub(super) _cancel_on_drop: oneshot::Sender<()>,
}

struct PollInFlight {
    /// The jobs that it asks for, those for the spare workers included.
    want: usize,
    spare: usize,
    beats: Vec<(AttemptId, Bytes)>,
    reports: usize,
    began: Instant,
    overdue_at: Instant,
    /// What wakeups have said meanwhile. The reply may be older than they are.
    woken_up: u64,
}

/// The parts of a poll that come from its poller.
pub(super) struct PollContents {
    pub(super) want: usize,
    pub(super) spare: usize,
    pub(super) beats: Vec<(AttemptId, Bytes)>,
    pub(super) reports: Vec<(AttemptId, AttemptOutcome)>,
    pub(super) held: Vec<AttemptId>,
}

impl Poller {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            backlog: 0,
            running: BTreeMap::new(),
            reports: VecDeque::new(),
            beats: BTreeMap::new(),
            spare: 0,
            poll: None,
            failures: 0,
            next_poll: now,
            renewed: now,
        }
    }

    /// Brings the next renewal of the lease forward.
    pub(super) fn poll_by(&mut self, time: Instant) {
        self.next_poll = self.next_poll.min(time);
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.backlog > 0
    }

    pub(super) fn woken_up(&mut self, backlog: u64) {
        self.backlog = self.backlog.max(backlog);
        if let Some(poll) = &mut self.poll {
            poll.woken_up = poll.woken_up.max(backlog);
        }
    }

    /// The jobs that it is worth a worker's while to wait for.
    pub(super) fn jobs_available(&self, now: Instant) -> u64 {
        match &self.poll {
            _ if self.failures > 0 => 0,
            Some(poll) if now >= poll.overdue_at => poll.want as u64,
            poll => self.backlog + (self.spare + poll.as_ref().map_or(0, |it| it.spare)) as u64,
        }
    }

    /// The workers that are about to get a job from it.
    pub(super) fn promised(&self, now: Instant) -> usize {
        match &self.poll {
            _ if self.failures > 0 => 0,
            Some(poll) if now >= poll.overdue_at => 0,
            poll => self.spare + poll.as_ref().map_or(0, |poll| poll.want),
        }
    }

    /// Begins a poll, if one is called for with `free` workers that have no job in sight.
    pub(super) fn begin_poll(
        &mut self,
        free: usize,
        lease: Duration,
        now: Instant,
    ) -> Option<PollContents> {
        // A partition that may be down must answer before any worker waits for it again.
        let (backlog, spare) = if self.failures > 0 { (0, 0) } else { (self.backlog, self.spare) };
        let spare = spare.min(WANT_MAX);
        let want = (free.min(WANT_MAX - spare) as u64).min(backlog) as usize;
        let is_due = now >= self.next_poll;
        let is_called_for = match self.failures {
            0 => want > 0 || !self.reports.is_empty() || (is_due && !self.running.is_empty()),
            _ => is_due,
        };
        if self.poll.is_some() || !is_called_for {
            return None;
        }
        let mut bytes = 0;
        let fits = |(_, outcome): &&(AttemptId, AttemptOutcome)| {
            let size =
                if let AttemptOutcome::Returned(result) = outcome { result.len() } else { 0 };
            bytes += size;
            bytes - size < RESULT_BYTES
        };
        let reports: Vec<_> =
            self.reports.iter().take(REPORTS_MAX).take_while(fits).cloned().collect();
        let details = |(attempt, it): (&AttemptId, &RunningAttempt)| {
            Some((*attempt, it.heartbeat.as_ref()?.take_details()?))
        };
        self.beats.extend(self.running.iter().filter_map(details));
        let beats = self.beats.iter().take(BEATS_MAX).map(|(attempt, it)| (*attempt, it.clone()));
        let beats: Vec<_> = beats.collect();
        let later = self.reports.iter().skip(reports.len()).map(|(attempt, _)| attempt);
        let held = self.running.keys().chain(later).copied().collect();
        let overdue_at = now + POLL_OVERDUE_AFTER;
        self.poll = Some(PollInFlight {
            want: want + spare,
            spare,
            beats: beats.clone(),
            reports: reports.len(),
            began: now,
            overdue_at,
            woken_up: 0,
        });
        self.next_poll = now + lease / 3;
        self.spare = 0;
        Some(PollContents { want, spare, beats, reports, held })
    }

    pub(super) fn answered(&mut self, backlog: u64) {
        let poll = self.poll.take().expect("each poll ends once");
        self.renewed = poll.began;
        self.reports.drain(..poll.reports);
        for (attempt, sent) in poll.beats {
            if self.beats.get(&attempt) == Some(&sent) {
                self.beats.remove(&attempt);
            }
        }
        self.backlog = backlog.max(poll.woken_up);
        self.failures = 0;
    }

    pub(super) fn failed(&mut self, now: Instant, random: u64) {
        self.next_poll = now + Backoff::PEER.delay(self.failures, random);
        self.poll = None;
        self.failures = self.failures.saturating_add(1);
    }

    pub(super) fn wake_at(&self, now: Instant) -> Option<Instant> {
        match &self.poll {
            Some(poll) => Some(poll.overdue_at).filter(|at| *at > now),
            None => (self.failures > 0 || !self.running.is_empty()).then_some(self.next_poll),
        }
    }

    /// From when the partition may have given up the attempts that run, if any do.
    pub(super) fn lease_end(&self, lease: Duration) -> Option<Instant> {
        (!self.running.is_empty()).then(|| self.renewed + lease)
    }

    /// Whether the partition knows all, and counts no job as this node's.
    pub(super) fn is_settled(&self) -> bool {
        self.running.is_empty()
            && self.reports.is_empty()
            && self.poll.is_none()
            && self.failures == 0
    }

    pub(super) fn is_finished(&self) -> bool {
        self.is_settled() && self.backlog == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::JobId;

    const LEASE: Duration = Duration::from_secs(15);

    fn with_backlog(jobs: u64) -> (Poller, Instant) {
        let now = Instant::now();
        let mut poller = Poller::new(now);
        poller.woken_up(jobs);
        (poller, now)
    }

    #[test]
    fn a_wakeup_that_overtakes_an_empty_reply_is_not_forgotten() {
        let (mut poller, now) = with_backlog(1);
        poller.begin_poll(1, LEASE, now).unwrap();
        poller.woken_up(1);
        poller.answered(0);
        assert_eq!(poller.begin_poll(5, LEASE, now).map(|it| it.want), Some(1));
        poller.answered(0);
        assert!(poller.is_finished());
    }

    #[test]
    fn a_report_is_repeated_until_it_is_answered_and_its_job_is_held_until_it_is_sent() {
        let (mut poller, now) = with_backlog(0);
        let attempt = |poll| AttemptId(JobId::FIRST, poll);
        poller.reports.extend((0..=REPORTS_MAX as u64).map(|n| (attempt(n), AttemptOutcome::Done)));
        let first = poller.begin_poll(0, LEASE, now).unwrap();
        assert_eq!(first.held, [attempt(REPORTS_MAX as u64)]);
        poller.failed(now, 0);
        assert!(poller.begin_poll(0, LEASE, now).is_none());

        let later = poller.wake_at(now).unwrap();
        assert_eq!(poller.begin_poll(0, LEASE, later).unwrap().reports, first.reports);
        poller.answered(0);
        assert_eq!(poller.reports, [(attempt(REPORTS_MAX as u64), AttemptOutcome::Done)]);
    }

    #[test]
    fn no_worker_is_kept_for_a_partition_that_does_not_answer() {
        let (mut poller, now) = with_backlog(100);
        poller.begin_poll(2, LEASE, now).unwrap();
        assert_eq!((poller.promised(now), poller.promised(now + POLL_OVERDUE_AFTER)), (2, 0));
        poller.failed(now, 0);
        assert_eq!(
            poller.begin_poll(2, LEASE, now + POLL_OVERDUE_AFTER).map(|it| it.want),
            Some(0)
        );
        poller.answered(100);
        assert_eq!(
            poller.begin_poll(2, LEASE, now + POLL_OVERDUE_AFTER).map(|it| it.want),
            Some(2)
        );
    }
}
