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
    leases::ClaimLease,
    lines::{Backlog, LineId, WorkerShares},
    wire::{AttemptId, AttemptOutcome},
};
use crate::{
    actor::Backoff,
    collections::{VecMap, VecSet},
};

/// Jobs that one poll asks for. It is below [`REPORTS_MAX`], so reports cannot pile up.
const WANT_MAX: usize = 128;

/// Reports in one poll. Each can have a kilobyte of text.
const REPORTS_MAX: usize = 256;

/// A poll gets no further large result once it has this many bytes of them.
const RESULT_BYTES: usize = 1024 * 1024;

/// A result up to this size waits for no larger one.
const SMALL_RESULT_BYTES: usize = RESULT_BYTES / REPORTS_MAX;

/// Heartbeats in one poll. Each can have four kilobytes of details.
const BEATS_MAX: usize = 1024;

/// Workers wait this long for one partition. After that they take what comes first.
const POLL_OVERDUE_AFTER: Duration = Duration::from_millis(500);

/// While attempts run, their node asks this often whether they are still wanted, in case a wakeup
/// was lost.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Poller {
    /// Its ready jobs, as last heard.
    backlog: Backlog,
    pub(super) running: BTreeMap<AttemptId, RunningAttempt>,
    /// Each stays until a poll that carried it has been answered.
    pub(super) reports: VecDeque<Report>,
    /// Heartbeats' details. They too stay until a poll that carried them has been answered.
    pub(super) beats: BTreeMap<AttemptId, Bytes>,
    /// Workers that have returned a result, and are kept for the jobs that it may lead to. Those
    /// are then granted in the entry that records the result.
    pub(super) spare: usize,
    poll: Option<PollInFlight>,
    /// Polls in a row that failed. Any of them may have been granted jobs, which the next frees.
    failures: u32,
    /// When to ask after the running attempts, or after a failure to try again.
    next_poll: Instant,
    /// It covers the poll under way, and is kept for as long as the partition may have a claim.
    pub(super) lease: Option<Arc<ClaimLease>>,
}

pub(super) struct Report {
    pub(super) attempt: AttemptId,
    pub(super) line: LineId,
    pub(super) outcome: AttemptOutcome,
}

pub(super) struct RunningAttempt {
    /// When to look at it again.
    pub(super) deadline: Instant,
    pub(super) ends_at: Instant,
    pub(super) heartbeat: Option<Arc<Heartbeat>>,
    /// The longest time between its heartbeats.
    pub(super) silence: Option<Duration>,
    pub(super) line: LineId,
    pub(super) state: AttemptState,
}

pub(super) enum AttemptState {
    Wanted {
        _cancel_on_drop: oneshot::Sender<()>,
    },
    /// It has been cancelled, and ends so once its worker has dropped it.
    Stopping(AttemptOutcome),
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
    woken_up: Backlog,
}

/// The parts of a poll that come from its poller.
pub(super) struct PollContents {
    pub(super) want: usize,
    pub(super) spare: usize,
    pub(super) limits: VecMap<LineId, usize>,
    pub(super) beats: Vec<(AttemptId, Bytes)>,
    pub(super) reports: Vec<(AttemptId, AttemptOutcome)>,
    pub(super) held: Vec<AttemptId>,
}

impl Poller {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            backlog: Backlog::new(),
            running: BTreeMap::new(),
            reports: VecDeque::new(),
            beats: BTreeMap::new(),
            spare: 0,
            poll: None,
            failures: 0,
            next_poll: now,
            lease: None,
        }
    }

    /// Brings the next poll forward.
    pub(super) fn poll_by(&mut self, time: Instant) {
        self.next_poll = self.next_poll.min(time);
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub(super) fn woken_up(&mut self, backlog: &Backlog) {
        raise(&mut self.backlog, backlog);
        if let Some(poll) = &mut self.poll {
            raise(&mut poll.woken_up, backlog);
        }
    }

    /// The jobs that it is worth a worker's while to wait for.
    pub(super) fn jobs_available(&self, shares: &WorkerShares, now: Instant) -> u64 {
        let takeable = shares.takeable(&self.backlog, 0);
        match &self.poll {
            _ if self.failures > 0 => 0,
            Some(poll) if now >= poll.overdue_at => poll.want as u64,
            Some(poll) => (takeable + poll.spare as u64).max(poll.want as u64) + self.spare as u64,
            None => takeable + self.spare as u64,
        }
    }

    /// The jobs that its poll asks for, unless that is overdue.
    pub(super) fn asked(&self, now: Instant) -> usize {
        self.poll.as_ref().filter(|poll| now < poll.overdue_at).map_or(0, |poll| poll.want)
    }

    /// The workers that are about to get a job from it.
    pub(super) fn promised(&self, now: Instant) -> usize {
        match &self.poll {
            _ if self.failures > 0 => 0,
            Some(poll) if now >= poll.overdue_at => 0,
            poll => self.spare + poll.as_ref().map_or(0, |poll| poll.want),
        }
    }

    /// Begins a poll, if one is called for with `free` workers that have no job in sight. The
    /// node's other polls have `asked` for so many jobs.
    pub(super) fn begin_poll(
        &mut self,
        free: usize,
        shares: &WorkerShares,
        asked: usize,
        now: Instant,
    ) -> Option<PollContents> {
        // A partition that may be down must answer before any worker waits for it again.
        let takeable = shares.takeable(&self.backlog, asked);
        let (backlog, spare) = if self.failures > 0 { (0, 0) } else { (takeable, self.spare) };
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
        let (sent, behind) = self.choose_reports();
        let reports = self.reports.iter().take(sent).map(|it| (it.attempt, it.outcome.clone()));
        let reports: Vec<_> = reports.collect();
        let details = |(attempt, it): (&AttemptId, &RunningAttempt)| {
            Some((*attempt, it.heartbeat.as_ref()?.take_details()?))
        };
        self.beats.extend(self.running.iter().filter_map(details));
        let beats = self.beats.iter().take(BEATS_MAX).map(|(attempt, it)| (*attempt, it.clone()));
        let beats: Vec<_> = beats.collect();
        let later = self.reports.iter().skip(sent).map(|it| &it.attempt);
        let held = self.running.keys().chain(later).copied().collect();
        let overdue_at = now + POLL_OVERDUE_AFTER;
        self.poll = Some(PollInFlight {
            want: want + spare,
            spare,
            beats: beats.clone(),
            reports: reports.len(),
            began: now,
            overdue_at,
            woken_up: Backlog::new(),
        });
        self.next_poll = now + POLL_INTERVAL;
        self.spare = 0;
        let mut limits = shares.limits(&self.backlog, want + spare, asked);
        limits.extend(behind.into_iter().map(|line| (line, 0)));
        Some(PollContents { want, spare, limits, beats, reports, held })
    }

    /// Moves the reports for the next poll to the front, and gives their number. It also gives the
    /// lines whose large results must wait: they get no further job, or those would pile up.
    fn choose_reports(&mut self) -> (usize, VecSet<LineId>) {
        let mut bytes = 0;
        let fits = |report: &Report| match &report.outcome {
            AttemptOutcome::Returned(result) if result.len() > SMALL_RESULT_BYTES => {
                bytes += result.len();
                bytes - result.len() < RESULT_BYTES
            }
            _ => true,
        };
        let (first, later): (VecDeque<_>, VecDeque<_>) = self.reports.drain(..).partition(fits);
        let chosen = (first.len().min(REPORTS_MAX), later.iter().map(|it| it.line).collect());
        self.reports.extend(first.into_iter().chain(later));
        chosen
    }

    pub(super) fn answered(&mut self, backlog: Backlog, now: Instant) {
        let poll = self.poll.take().expect("each poll ends once");
        self.lease.iter().for_each(|lease| lease.renew(poll.began, now));
        self.reports.drain(..poll.reports);
        for (attempt, sent) in poll.beats {
            if self.beats.get(&attempt) == Some(&sent) {
                self.beats.remove(&attempt);
            }
        }
        self.backlog = backlog;
        raise(&mut self.backlog, &poll.woken_up);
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

    /// Whether the partition knows all, and counts no job as this node's.
    pub(super) fn is_settled(&self) -> bool {
        self.running.is_empty()
            && self.reports.is_empty()
            && self.poll.is_none()
            && self.failures == 0
    }

    pub(super) fn is_finished(&self) -> bool {
        self.is_settled() && self.backlog.is_empty()
    }
}

fn raise(backlog: &mut Backlog, to: &Backlog) {
    for (line, jobs) in to {
        let known = backlog.entry(*line).or_default();
        *known = (*known).max(*jobs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::JobId;

    fn jobs(jobs: u64) -> Backlog {
        (jobs > 0).then_some((LineId::MAIN, jobs)).into_iter().collect()
    }

    fn report(number: u64, line: u32, outcome: AttemptOutcome) -> Report {
        Report { attempt: AttemptId(JobId::FIRST, number), line: LineId(line), outcome }
    }

    impl Poller {
        fn poll_for(&mut self, free: usize, now: Instant) -> Option<PollContents> {
            self.begin_poll(free, &WorkerShares::default(), 0, now)
        }
    }

    fn with_backlog(count: u64) -> (Poller, Instant) {
        let now = Instant::now();
        let mut poller = Poller::new(now);
        poller.woken_up(&jobs(count));
        (poller, now)
    }

    #[test]
    fn a_wakeup_that_overtakes_an_empty_reply_is_not_forgotten() {
        let (mut poller, now) = with_backlog(1);
        poller.poll_for(1, now).unwrap();
        poller.woken_up(&jobs(1));
        poller.answered(jobs(0), now);
        assert_eq!(poller.poll_for(5, now).map(|it| it.want), Some(1));
        poller.answered(jobs(0), now);
        assert!(poller.is_finished());
    }

    #[test]
    fn a_report_is_repeated_until_it_is_answered_and_its_job_is_held_until_it_is_sent() {
        let (mut poller, now) = with_backlog(0);
        let attempt = |poll| AttemptId(JobId::FIRST, poll);
        poller.reports.extend((0..=REPORTS_MAX as u64).map(|n| report(n, 0, AttemptOutcome::Done)));
        let first = poller.poll_for(0, now).unwrap();
        assert_eq!(first.held, [attempt(REPORTS_MAX as u64)]);
        poller.failed(now, 0);
        assert!(poller.poll_for(0, now).is_none());

        let later = poller.wake_at(now).unwrap();
        assert_eq!(poller.poll_for(0, later).unwrap().reports, first.reports);
        poller.answered(jobs(0), now);
        assert!(poller.reports.iter().map(|it| it.attempt).eq([attempt(REPORTS_MAX as u64)]));
    }

    #[test]
    fn large_results_hold_up_only_their_own_line() {
        let (mut poller, now) = with_backlog(1);
        let result = |bytes| AttemptOutcome::Returned(vec![0; bytes].into());
        poller.reports.extend((0..6).map(|n| report(n, 1, result(RESULT_BYTES / 4))));
        poller.reports.push_back(report(6, 2, result(100)));
        let poll = poller.poll_for(1, now).unwrap();
        assert_eq!(Vec::from_iter(poll.reports.iter().map(|(it, _)| it.1)), [0, 1, 2, 3, 6]);
        assert_eq!((poll.want, poll.limits), (1, [(LineId(1), 0)].into()));
        poller.answered(jobs(0), now);
        assert!(poller.reports.iter().map(|it| it.attempt.1).eq([4, 5]));
    }

    #[test]
    fn no_worker_is_kept_for_a_partition_that_does_not_answer() {
        let (mut poller, now) = with_backlog(100);
        poller.poll_for(2, now).unwrap();
        assert_eq!((poller.promised(now), poller.promised(now + POLL_OVERDUE_AFTER)), (2, 0));
        poller.failed(now, 0);
        assert_eq!(poller.poll_for(2, now + POLL_OVERDUE_AFTER).map(|it| it.want), Some(0));
        poller.answered(jobs(100), now);
        assert_eq!(poller.poll_for(2, now + POLL_OVERDUE_AFTER).map(|it| it.want), Some(2));
    }
}
