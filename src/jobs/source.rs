//! What a node knows of one partition, and what it owes it. Time is an argument.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use tokio::{sync::oneshot, time::Instant};

use super::{
    Pulse,
    wire::{Outcome, Token},
};
use crate::actor::Backoff;

/// Jobs that one visit asks for. It is below [`REPORTS_MAX`], so reports cannot pile up.
const WANT_MAX: usize = 128;

/// Reports in one visit. Each can have a kilobyte of text.
const REPORTS_MAX: usize = 256;

/// A visit gets no further report once it has this many bytes of results.
const RESULT_BYTES: usize = 1024 * 1024;

/// Heartbeats in one visit. Each can have four kilobytes of details.
const BEATS_MAX: usize = 1024;

/// Workers wait this long for one partition. After that they take what comes first.
const PATIENCE: Duration = Duration::from_millis(500);

/// The last delay is well within the shortest lease.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));

pub(super) struct Source {
    /// Its ready jobs, as last heard.
    backlog: u64,
    pub(super) running: BTreeMap<Token, Running>,
    /// Each stays until a visit that carried it has been answered.
    pub(super) reports: VecDeque<(Token, Outcome)>,
    /// Likewise.
    pub(super) beats: BTreeMap<Token, Bytes>,
    /// Workers that have returned a result, and are kept for the jobs that it may lead to. Those
    /// are then granted in the entry that records the result.
    pub(super) spare: usize,
    visit: Option<UnderWay>,
    /// Visits in a row that failed. Any of them may have been granted jobs, which the next frees.
    failures: u32,
    /// When to renew the lease, or after a failure to try again.
    next_visit: Instant,
    /// When the last visit that was answered set out. The lease began no earlier.
    renewed: Instant,
}

pub(super) struct Running {
    /// When to look at it again.
    pub(super) deadline: Instant,
    pub(super) ends_at: Instant,
    pub(super) pulse: Option<Arc<Pulse>>,
    /// The longest time between its heartbeats.
    pub(super) silence: Option<Duration>,
    /// Dropping it cancels the attempt.
    pub(super) _leash: oneshot::Sender<()>,
}

struct UnderWay {
    /// With the spare workers.
    want: usize,
    spare: usize,
    beats: Vec<(Token, Bytes)>,
    reports: usize,
    began: Instant,
    overdue_at: Instant,
    /// What rings have said meanwhile. The reply may be older than they are.
    rung: u64,
}

/// The parts of a visit that come from its source.
pub(super) struct Errand {
    pub(super) want: usize,
    pub(super) spare: usize,
    pub(super) beats: Vec<(Token, Bytes)>,
    pub(super) reports: Vec<(Token, Outcome)>,
    pub(super) held: Vec<Token>,
}

impl Source {
    pub(super) fn new(now: Instant) -> Self {
        let (running, reports, beats, spare) = Default::default();
        Self {
            backlog: 0,
            running,
            reports,
            beats,
            spare,
            visit: None,
            failures: 0,
            next_visit: now,
            renewed: now,
        }
    }

    /// Brings the next renewal of the lease forward.
    pub(super) fn visit_by(&mut self, time: Instant) {
        self.next_visit = self.next_visit.min(time);
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.backlog > 0
    }

    pub(super) fn rung(&mut self, backlog: u64) {
        self.backlog = self.backlog.max(backlog);
        self.visit.iter_mut().for_each(|visit| visit.rung = visit.rung.max(backlog));
    }

    /// The jobs that it is worth a worker's while to wait for.
    pub(super) fn on_offer(&self, now: Instant) -> u64 {
        match &self.visit {
            _ if self.failures > 0 => 0,
            Some(visit) if now >= visit.overdue_at => visit.want as u64,
            visit => self.backlog + (self.spare + visit.as_ref().map_or(0, |it| it.spare)) as u64,
        }
    }

    /// The workers that are about to get a job from it.
    pub(super) fn promised(&self, now: Instant) -> usize {
        match &self.visit {
            _ if self.failures > 0 => 0,
            Some(visit) if now >= visit.overdue_at => 0,
            visit => self.spare + visit.as_ref().map_or(0, |visit| visit.want),
        }
    }

    /// Begins a visit, if one is called for with `free` workers that have no job in sight.
    pub(super) fn set_out(&mut self, free: usize, lease: Duration, now: Instant) -> Option<Errand> {
        // A partition that may be down must answer before any worker waits for it again.
        let (backlog, spare) = if self.failures > 0 { (0, 0) } else { (self.backlog, self.spare) };
        let spare = spare.min(WANT_MAX);
        let want = (free.min(WANT_MAX - spare) as u64).min(backlog) as usize;
        let is_due = now >= self.next_visit;
        let is_called_for = match self.failures {
            0 => want > 0 || !self.reports.is_empty() || (is_due && !self.running.is_empty()),
            _ => is_due,
        };
        if self.visit.is_some() || !is_called_for {
            return None;
        }
        let mut bytes = 0;
        let fits = |(_, outcome): &&(Token, Outcome)| {
            let size = if let Outcome::Returned(result) = outcome { result.len() } else { 0 };
            bytes += size;
            bytes - size < RESULT_BYTES
        };
        let reports: Vec<_> =
            self.reports.iter().take(REPORTS_MAX).take_while(fits).cloned().collect();
        let details =
            |(token, it): (&Token, &Running)| Some((*token, it.pulse.as_ref()?.take_details()?));
        self.beats.extend(self.running.iter().filter_map(details));
        let beats = self.beats.iter().take(BEATS_MAX).map(|(token, it)| (*token, it.clone()));
        let beats: Vec<_> = beats.collect();
        let later = self.reports.iter().skip(reports.len()).map(|(token, _)| token);
        let held = self.running.keys().chain(later).copied().collect();
        let overdue_at = now + PATIENCE;
        self.visit = Some(UnderWay {
            want: want + spare,
            spare,
            beats: beats.clone(),
            reports: reports.len(),
            began: now,
            overdue_at,
            rung: 0,
        });
        (self.next_visit, self.spare) = (now + lease / 3, 0);
        Some(Errand { want, spare, beats, reports, held })
    }

    pub(super) fn answered(&mut self, backlog: u64) {
        let visit = self.visit.take().expect("each visit ends once");
        self.renewed = visit.began;
        self.reports.drain(..visit.reports);
        for (token, sent) in visit.beats {
            if self.beats.get(&token) == Some(&sent) {
                self.beats.remove(&token);
            }
        }
        (self.backlog, self.failures) = (backlog.max(visit.rung), 0);
    }

    pub(super) fn failed(&mut self, now: Instant, random: u64) {
        self.next_visit = now + BACKOFF.delay(self.failures, random);
        (self.visit, self.failures) = (None, self.failures.saturating_add(1));
    }

    pub(super) fn wake_at(&self, now: Instant) -> Option<Instant> {
        match &self.visit {
            Some(visit) => Some(visit.overdue_at).filter(|at| *at > now),
            None => (self.failures > 0 || !self.running.is_empty()).then_some(self.next_visit),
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
            && self.visit.is_none()
            && self.failures == 0
    }

    pub(super) fn is_spent(&self) -> bool {
        self.is_settled() && self.backlog == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::JobId;

    const LEASE: Duration = Duration::from_secs(15);

    fn with_backlog(jobs: u64) -> (Source, Instant) {
        let now = Instant::now();
        let mut source = Source::new(now);
        source.rung(jobs);
        (source, now)
    }

    #[test]
    fn a_ring_that_overtakes_an_empty_reply_is_not_forgotten() {
        let (mut source, now) = with_backlog(1);
        source.set_out(1, LEASE, now).unwrap();
        source.rung(1);
        source.answered(0);
        assert_eq!(source.set_out(5, LEASE, now).map(|it| it.want), Some(1));
        source.answered(0);
        assert!(source.is_spent());
    }

    #[test]
    fn a_report_is_repeated_until_it_is_answered_and_its_job_is_held_until_it_is_sent() {
        let (mut source, now) = with_backlog(0);
        let token = |visit| Token(JobId::FIRST, visit);
        source.reports.extend((0..=REPORTS_MAX as u64).map(|n| (token(n), Outcome::Done)));
        let first = source.set_out(0, LEASE, now).unwrap();
        assert_eq!(first.held, [token(REPORTS_MAX as u64)]);
        source.failed(now, 0);
        assert!(source.set_out(0, LEASE, now).is_none());

        let later = source.wake_at(now).unwrap();
        assert_eq!(source.set_out(0, LEASE, later).unwrap().reports, first.reports);
        source.answered(0);
        assert_eq!(source.reports, [(token(REPORTS_MAX as u64), Outcome::Done)]);
    }

    #[test]
    fn no_worker_is_kept_for_a_partition_that_does_not_answer() {
        let (mut source, now) = with_backlog(100);
        source.set_out(2, LEASE, now).unwrap();
        assert_eq!((source.promised(now), source.promised(now + PATIENCE)), (2, 0));
        source.failed(now, 0);
        assert_eq!(source.set_out(2, LEASE, now + PATIENCE).map(|it| it.want), Some(0));
        source.answered(100);
        assert_eq!(source.set_out(2, LEASE, now + PATIENCE).map(|it| it.want), Some(2));
    }
}
