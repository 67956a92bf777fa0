//! One workflow between the store and memory: its head, its history and its lines of events.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    records::{BlockedFlag, Head, MAIN_LINE, Page, QueuedEvent, blocked_key, head_key, key_in},
    state::{Engine, Run},
};
use crate::{
    actor::{Failure, Reason},
    runtime::Timeline,
    shard::{Table, after, prefix_end},
    workflow::{
        Event, EventKind, history::RunParameters, limits::*, payload::Payload,
        threads::MachineHandle, wire::owner,
    },
};

/// The head is written at every event, so a longer tail becomes a page.
const TAIL_BYTES: usize = 2 * 1024;

/// A history of up to this many events is replayed as quickly as its head is read.
const SHORT_HISTORY: u64 = 8;

/// The time for which idle code is kept grows with what its replay would cost.
const IDLE_MIN: Duration = Duration::from_secs(5);
const IDLE_PER_EVENT: Duration = Duration::from_millis(5);
const IDLE_MAX: Duration = Duration::from_secs(60);

/// Blocked workflows that are tried again in one step after a change of leader.
const BLOCKED_AT_ONCE: usize = 256;

pub(super) fn missing(key: &str, what: &str) -> Failure {
    Failure::NotDelivered(Reason::Unreadable(format!("workflow {key:?}: {what} is missing")))
}

impl Engine<'_> {
    /// Runs `work` on the workflow, if there is one, and adds what has changed to the transaction.
    pub(super) fn with_run<T>(
        &mut self,
        key: &Arc<str>,
        work: impl FnOnce(&mut Self, &mut Run) -> Result<T, Failure>,
    ) -> Result<Option<T>, Failure> {
        let Some(mut run) = self.check_out(key)? else { return Ok(None) };
        let output = work(self, &mut run)?;
        self.check_in(run);
        Ok(Some(output))
    }

    pub(super) fn check_out(&mut self, key: &Arc<str>) -> Result<Option<Box<Run>>, Failure> {
        if let Some(run) = self.turns.due.remove(key).or_else(|| self.runs.take(key)) {
            return Ok(Some(run));
        }
        let head = self.transaction.get(Table::Heads, &head_key(key))?;
        Ok(head.map(|head| Run::new(key.clone(), head)))
    }

    pub(super) fn check_in(&mut self, mut run: Box<Run>) {
        if run.is_due {
            self.turns.due.insert(run.key.clone(), run);
            return;
        }
        let due_before = run.head.due;
        self.save_if_changed(&mut run);
        // A timer that has fired and is not moved must fire again: the time may have gone back.
        if std::mem::take(&mut run.is_woken) {
            if let Some(at) = run.head.expires {
                self.transaction.keep_timer(Timeline::Elapsed, at);
            }
            if let Some(due) = run.head.due.filter(|due| Some(*due) == due_before) {
                self.transaction.keep_timer(Timeline::Date, due);
            }
        }
        let is_worth_keeping = |machine: &MachineHandle| {
            machine.is_slow
                || run.head.resume_at == Some(0)
                || run.head.events + run.head.signals_waiting() > SHORT_HISTORY
                || run.head.jobs().any(|(_, job)| job.outside_until.is_none())
        };
        if run.machine.as_ref().is_some_and(is_worth_keeping) && !run.is_deleted {
            self.runs.offer(run);
        }
    }

    pub(super) fn save_if_changed(&mut self, run: &mut Run) {
        if !std::mem::take(&mut run.is_changed) {
            return;
        }
        let Run { key, head, is_deleted, was_blocked, had_failed_steps, open_tasks, .. } = run;
        let before = std::mem::replace(open_tasks, head.open_tasks());
        if let Some(kind) = self.kind_of(key).filter(|_| before != *open_tasks) {
            self.intake.note_tasks(kind, before, open_tasks);
        }
        let due = head.next_due(self.registry).filter(|_| !*is_deleted);
        if due != head.due {
            let before = std::mem::replace(&mut head.due, due);
            self.transaction.move_timer(&owner(key.clone()), Timeline::Date, before, due);
        }
        if let Some(retention) = head.retention_to_begin() {
            // The present millisecond has partly passed.
            let expires =
                (self.transaction.shard().now(Timeline::Elapsed) + 1).saturating_add(retention);
            head.expires = Some(expires);
            self.transaction.move_timer(&owner(key.clone()), Timeline::Elapsed, None, head.expires);
        }
        if let Some(expires) = head.expires.take_if(|_| *is_deleted) {
            self.transaction.move_timer(
                &owner(key.clone()),
                Timeline::Elapsed,
                Some(expires),
                None,
            );
        }
        let is_blocked = head.blocked.is_some();
        if std::mem::replace(was_blocked, is_blocked) != is_blocked {
            head.blocked_since = is_blocked.then(|| self.now());
            self.census.is_stale = true;
            match is_blocked {
                true => self.transaction.put(Table::Events, blocked_key(key), &BlockedFlag),
                false => self.transaction.delete(Table::Events, blocked_key(key)),
            }
        }
        let has_failed_steps = head.has_failed_steps();
        self.census.is_stale |=
            std::mem::replace(had_failed_steps, has_failed_steps) != has_failed_steps;
        match is_deleted {
            true => self.transaction.delete(Table::Heads, head_key(key)),
            false => self.transaction.put(Table::Heads, head_key(key), head),
        }
    }

    /// A new workflow, which has yet to be advanced and checked in.
    pub(super) fn create(&mut self, key: &Arc<str>, input: Payload) -> Box<Run> {
        let birth = [self.random(), self.random()];
        let mut run = Run::new(key.clone(), Head { birth, started: self.now(), ..Head::default() });
        self.registry.count(key, crate::workflow::Status::Running);
        self.open_run(&mut run, input, 1);
        run
    }

    /// Empties the history, and puts the start of the next run before all that waits.
    pub(super) fn open_run(&mut self, run: &mut Run, input: Payload, first_step: u64) {
        self.drop_history(run);
        run.head.run += 1;
        let (kind, id) = split_key(&run.key);
        let opening = RunParameters {
            run: run.head.run,
            seed: [(); 4].map(|()| self.random() as u32),
            history_limit: self
                .registry
                .find(kind)
                .map_or(HISTORY_EVENTS_MAX, |it| it.history_limit),
        };
        let start = Event::new(EventKind::Started, first_step, kind).with(input);
        let start = Event { target: id.into(), opening: Some(opening), time: self.now(), ..start };
        self.queue_event_first(run, start);
    }

    /// Any number of signals may be left. Its timer fires again for those that the transaction has no room
    /// for.
    pub(super) fn delete(&mut self, run: &mut Run) {
        run.is_changed = true;
        while let Some((line, (front, back))) = run.head.lines.pop_first() {
            for place in front..back {
                if self.transaction.is_large() {
                    run.head.lines.insert(line, (place, back));
                    return;
                }
                self.transaction.delete(Table::Events, run.head.line_key(&line, place));
            }
        }
        self.drop_history(run);
        self.turns.forget(&run.key);
        run.is_deleted = true;
    }

    fn drop_history(&mut self, run: &mut Run) {
        for page in 0..std::mem::take(&mut run.head.pages) {
            self.transaction.delete(Table::Events, run.head.page_key(page));
        }
        (run.head.tail, run.head.events) = Default::default();
        run.head.warnings.retain(|it| it.outlasts_run());
        run.machine = None;
        run.is_changed = true;
    }

    /// Adds to the history.
    pub(super) fn record<'a>(
        &mut self,
        run: &mut Run,
        events: impl IntoIterator<Item = &'a Event>,
    ) {
        let head = &mut run.head;
        let mut tail = Vec::with_capacity(head.tail.len() + 256);
        tail.extend_from_slice(&head.tail);
        for event in events {
            event.append_to(&mut tail);
            head.events += 1;
        }
        head.tail = tail.into();
        run.is_changed = true;
        if head.tail.len() > TAIL_BYTES {
            let page = Page(std::mem::take(&mut head.tail));
            self.transaction.put(Table::Events, head.page_key(head.pages), &page);
            head.pages += 1;
        }
    }

    pub(super) fn page(&self, run: &Run, page: u32) -> Result<Page, Failure> {
        let found = self.transaction.get(Table::Events, &run.head.page_key(page))?;
        found.ok_or_else(|| missing(&run.key, "a page of its history"))
    }

    /// The whole history, as it is stored.
    pub(super) fn pages(&self, run: &Run) -> Result<Vec<Bytes>, Failure> {
        let full = (0..run.head.pages).map(|page| Ok(self.page(run, page)?.0));
        full.chain([Ok(run.head.tail.clone())]).collect()
    }

    /// Has `event` wait for the code, behind all that arrived before it.
    pub(super) fn queue_event_last(&mut self, run: &mut Run, mut event: Event) {
        event.time = self.now();
        run.head.arrivals += 1;
        let (_, back) = run.head.lines.entry(line_of(&event).into()).or_default();
        let place = std::mem::replace(back, *back + 1);
        self.queue_event_at(run, place, QueuedEvent(run.head.arrivals, event));
    }

    pub(super) fn queue_event_first(&mut self, run: &mut Run, event: Event) {
        let (front, _) = run.head.lines.entry(line_of(&event).into()).or_default();
        *front -= 1;
        let place = *front;
        self.queue_event_at(run, place, QueuedEvent(0, event));
    }

    fn queue_event_at(&mut self, run: &mut Run, place: i64, waiting: QueuedEvent) {
        let key = run.head.line_key(line_of(&waiting.1), place);
        self.transaction.insert(Table::Events, key, &waiting);
        run.head.signal_bytes += signal_bytes(&waiting.1);
        run.is_changed = true;
    }

    /// The oldest event that the code would take now. A signal stays until the code listens for it,
    /// so it outlasts the run, and no history has one that was not wanted. While the code is not in
    /// memory, it is the event that the code may take, if there is only one such.
    pub(super) fn next_event(&mut self, run: &Run) -> Result<Option<Event>, Failure> {
        if run.machine.is_none() && run.head.lines.len() > 1 {
            return Ok(None);
        }
        let mut oldest: Option<QueuedEvent> = None;
        for (line, (front, _)) in &run.head.lines {
            if run.may_take_from(line) {
                let found =
                    self.transaction.get(Table::Events, &run.head.line_key(line, *front))?;
                let found: QueuedEvent =
                    found.ok_or_else(|| missing(&run.key, "a waiting event"))?;
                oldest = oldest.filter(|oldest| oldest.0 <= found.0).or(Some(found));
            }
        }
        Ok(oldest.map(|QueuedEvent(_, event)| event))
    }

    /// Takes what [`Self::next_event`] gave out of its line.
    pub(super) fn take_event(&mut self, run: &mut Run, event: &Event) {
        let line = line_of(event);
        let (front, back) = run.head.lines.get_mut(line).expect("it is the front of its line");
        assert!(front < back, "an empty line is removed");
        let place = std::mem::replace(front, *front + 1);
        if front == back {
            run.head.lines.remove(line);
        }
        self.transaction.delete(Table::Events, run.head.line_key(line, place));
        run.head.signal_bytes = run.head.signal_bytes.saturating_sub(signal_bytes(event));
        run.is_changed = true;
    }

    pub(super) fn evict_idle(&mut self, now: Instant) -> Result<(), Failure> {
        let mut woken = Vec::new();
        self.runs.retain(|run| {
            if let Some(Err(blockage)) = run.machine.as_ref().map(|it| it.view.check_quiet()) {
                woken.push((run.key.clone(), blockage));
            }
            let replay = IDLE_PER_EVENT * run.head.events.min(HISTORY_EVENTS_MAX) as u32;
            now.saturating_duration_since(run.used) < (IDLE_MIN + replay).min(IDLE_MAX)
        });
        for (key, blockage) in woken {
            if !self.transaction.is_large() {
                self.with_run(&key, |this, run| {
                    this.block(run, blockage);
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// New code comes with a new instance of the service, which tries every blocked workflow once.
    /// Returns where to go on, if more may be left.
    pub(super) fn wake_blocked(&mut self, from: &[u8]) -> Result<Option<Vec<u8>>, Failure> {
        let to = prefix_end(&blocked_key(""));
        let found =
            self.transaction.range::<BlockedFlag>(Table::Events, from, &to, BLOCKED_AT_ONCE)?;
        for (key, _) in &found {
            self.transaction.shard().wake(owner(key_in(key, blocked_key).into()));
        }
        Ok(found.get(BLOCKED_AT_ONCE - 1).map(|(last, _)| after(last)))
    }
}

impl Run {
    /// Whether the code would take an event from this line, as far as that is known.
    pub(super) fn may_take_from(&self, line: &str) -> bool {
        line == MAIN_LINE || self.machine.as_ref().is_none_or(|it| it.view.listens_to(line))
    }
}

fn signal_bytes(event: &Event) -> usize {
    let value = event.payload.as_ref().filter(|_| event.kind == EventKind::SignalReceived);
    value.map_or(0, Payload::len)
}

fn line_of(event: &Event) -> &str {
    if event.kind == EventKind::SignalReceived { &event.name } else { MAIN_LINE }
}
