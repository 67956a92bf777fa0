//! A supervisor's task: it judges each exit, and stops and starts children in order.

use std::{collections::BTreeSet, future::pending, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until, timeout};

use super::{
    Actors, Exit, Fate, Order, Restart, Strategy,
    backoff::{Budget, Intensity},
    control::{Control, Phase},
    family::{Child, Family, Membership},
};

/// An actor enforces its own deadline. One that is this much later still has a blocked scheduler,
/// and its supervisor goes on without it.
pub(super) const BLOCKED_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    /// End the child, and nothing else.
    Remove,
    /// The same, for a child that should have run.
    Abandon,
    Restart,
    Escalate,
}

/// `is_vital`: whether the supervisor fails when it cannot keep this child running.
fn verdict(restart: Restart, exit: &Exit, is_vital: bool, spend: impl FnOnce() -> bool) -> Verdict {
    match (restart, exit) {
        (Restart::Temporary, _) | (Restart::Transient, Exit::Normal) => Verdict::Remove,
        _ if spend() => Verdict::Restart,
        _ if is_vital => Verdict::Escalate,
        _ => Verdict::Abandon,
    }
}

impl Intensity {
    pub(super) fn default_of(actors: &Actors) -> Self {
        let config = actors.config();
        Self { max_restarts: config.max_restarts, window: config.restart_window }
    }
}

pub(super) struct Supervision {
    actors: Actors,
    family: Arc<Family>,
    /// `None` for the root, which also counts each child's restarts apart.
    membership: Option<Membership>,
    strategy: Strategy,
    intensity: Intensity,
    budget: Budget,
    /// Children to start. Those with the same time start in order, each when the last is up.
    due: BTreeSet<(Instant, u64)>,
    starting: Option<(Instant, Arc<Control>)>,
}

impl Supervision {
    pub(super) fn root(actors: &Actors) -> Self {
        Self::new(actors, Arc::clone(&actors.core.root), None, Strategy::OneForOne, None)
    }

    pub(super) fn new(
        actors: &Actors,
        family: Arc<Family>,
        membership: Option<Membership>,
        strategy: Strategy,
        intensity: Option<Intensity>,
    ) -> Self {
        Self {
            actors: actors.clone(),
            family,
            membership,
            strategy,
            intensity: intensity.unwrap_or_else(|| Intensity::default_of(actors)),
            budget: Budget::default(),
            due: BTreeSet::new(),
            starting: None,
        }
    }

    pub(super) async fn run(mut self) {
        let control = Arc::clone(&self.family.control);
        let exit = loop {
            let exit = self.supervise().await;
            self.family.set_closed(true);
            let is_final = control.read().1.is_some_and(Order::is_final);
            let Some(child) = self.membership.as_ref().filter(|_| !is_final) else { break exit };
            let child = Arc::clone(&child.child);
            self.halt_from(0, Instant::now()).await;
            if control.conclude(&exit, true).is_none() {
                child.report_down();
            }
            let goes_on = control.until(|phase, order| match (phase, order) {
                (_, Some(order)) if order.is_final() => Some(false),
                (Phase::Starting, _) => Some(true),
                _ => None,
            });
            if !goes_on.await {
                break exit;
            }
            self.budget = Budget::default();
            self.family.set_closed(false);
        };
        for child in self.family.children_from(0).iter().rev() {
            self.stop(child, Order::Stop).await;
        }
        match &self.membership {
            Some(membership) => membership.end(exit),
            None => control.end(exit),
        }
    }

    /// Runs until there is an order, or it gives up.
    async fn supervise(&mut self) -> Exit {
        let family = Arc::clone(&self.family);
        let mut is_up = false;
        loop {
            if !is_up && self.due.is_empty() && self.starting.is_none() {
                is_up = true;
                family.control.set_up();
            }
            tokio::select! {
                biased;
                _ = family.control.next_order() => return Exit::Normal,
                id = family.next_down() => {
                    if let Some(child) = family.child(id)
                        && !self.judge(&child).await
                    {
                        return Exit::Escalated(child.label());
                    }
                }
                () = self.start_next() => {}
            }
        }
    }

    /// Says whether the supervisor goes on.
    async fn judge(&mut self, child: &Child) -> bool {
        let (Phase::Down(exit), None) = child.control.read() else { return true };
        let exit = *exit;
        self.starting.take_if(|(_, starting)| starting.id == child.control.id);
        let now = Instant::now();
        let is_root = self.membership.is_none();
        let verdict = verdict(child.restart, &exit, !is_root || child.critical, || match is_root {
            true => child.failures.lock().get_or_insert_default().budget.spend(self.intensity, now),
            false => {
                let in_partition = self.family.partitions(|it| it.spend(child.key, now));
                in_partition.unwrap_or_else(|| self.budget.spend(self.intensity, now))
            }
        });
        if matches!(verdict, Verdict::Abandon | Verdict::Escalate) {
            tracing::error!(
                child = child.label(),
                "gave up on a child that keeps failing: it {exit}"
            );
        }
        if matches!(verdict, Verdict::Restart | Verdict::Escalate) {
            self.family.note_restart(child, &exit);
        }
        match (&verdict, &exit) {
            (Verdict::Remove, Exit::Normal) => {}
            (Verdict::Restart, _) => self.actors.post_fate(Fate::Restarted, &child.label(), &exit),
            _ => self.actors.post_fate(Fate::GivenUp, &child.label(), &exit),
        }
        match verdict {
            Verdict::Remove | Verdict::Abandon => child.control.order(Order::Stop),
            Verdict::Escalate => return self.halt_partition(child, now),
            Verdict::Restart => {
                let random = self.actors.core.env.random();
                let due = child.failures.lock().get_or_insert_default().restart_at(
                    child.backoff(),
                    now,
                    random,
                );
                match self.strategy {
                    Strategy::OneForOne => {
                        self.due.insert((due, child.control.id));
                    }
                    Strategy::OneForAll => self.halt_from(0, due).await,
                    Strategy::RestForOne => self.halt_from(child.control.id, due).await,
                }
            }
        }
        true
    }

    /// Takes down the partition of `culprit`, and says whether it has one. It waits for nobody to
    /// stop, since that would hold up the other partitions.
    fn halt_partition(&mut self, culprit: &Child, now: Instant) -> bool {
        let family = &self.family;
        let key = culprit.key;
        let escalated = family.partitions(|it| it.escalate(key, now, self.actors.env().random()));
        let Some((due, children)) = escalated else { return false };
        self.due.insert((due, culprit.control.id));
        let mut bystanders = 0;
        for child in children.into_iter().filter_map(|id| family.child(id)) {
            // The others are down and will be judged, are stopping, or hold no state yet.
            if child.control.read() != (Phase::Up, None) {
                continue;
            }
            bystanders += 1;
            if child.restart == Restart::Temporary {
                child.control.order(Order::Stop);
            } else {
                child.control.order(Order::Halt);
                self.due.insert((due, child.control.id));
            }
        }
        family.partitions(|it| it.count(key, |status| status.bystanders += bystanders));
        true
    }

    /// Stops the children from `first` on, last first, to start them again at `due`.
    async fn halt_from(&mut self, first: u64, due: Instant) {
        self.due.retain(|&(_, id)| id < first);
        self.starting.take_if(|(_, starting)| starting.id >= first);
        for child in self.family.children_from(first).iter().rev() {
            if child.restart == Restart::Temporary {
                self.stop(child, Order::Stop).await;
            } else {
                self.stop(child, Order::Halt).await;
                self.due.insert((due, child.control.id));
            }
        }
        self.family.excuse_from(first);
    }

    async fn stop(&self, child: &Child, order: Order) {
        child.control.order(order);
        let stopped = child.control.until(|phase, _| match phase {
            Phase::Ended(_) => Some(()),
            Phase::Down(_) if !order.is_final() => Some(()),
            _ => None,
        });
        if child.control.scheduler.is_none() {
            // A supervisor or a pool is bounded by the deadlines of its own children.
            return stopped.await;
        }
        let limit = child.stop_timeout().unwrap_or(self.actors.config().stop_timeout);
        if timeout(limit.saturating_add(BLOCKED_AFTER), stopped).await.is_err() {
            tracing::error!(child = child.label(), "a child cannot stop: its scheduler is blocked");
        }
    }

    /// Takes one step towards starting what is due. Safe to cancel.
    async fn start_next(&mut self) {
        let next = self.due.first().copied();
        if let Some((group, control)) = &self.starting {
            // A child that failed on its own need not wait for another that did.
            if next.is_none_or(|(due, _)| due == *group) || self.strategy != Strategy::OneForOne {
                // If it fails instead, `judge` ends this wait.
                let is_over = |phase: &Phase| matches!(phase, Phase::Up | Phase::Ended(_));
                control.until(|phase, _| is_over(phase).then_some(())).await;
            }
            self.starting = None;
            return;
        }
        let Some((due, id)) = next else { return pending().await };
        if due > Instant::now() {
            sleep_until(due).await;
        }
        self.due.pop_first();
        let Some(child) = self.family.child(id) else { return };
        match self.family.partitions(|it| it.down_until(child.key, Instant::now())) {
            Some(Some(later)) => _ = self.due.insert((later, id)),
            // In a partition no child waits for another to be up.
            Some(None) => child.control.start(),
            None => {
                child.control.start();
                self.starting = Some((due, Arc::clone(&child.control)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cell_of_the_restart_table() {
        use Restart::{Permanent, Temporary, Transient};
        let panicked = Exit::Panicked(String::new());
        let table = [
            (Permanent, &Exit::Normal, Verdict::Restart),
            (Permanent, &panicked, Verdict::Restart),
            (Transient, &Exit::Normal, Verdict::Remove),
            (Transient, &panicked, Verdict::Restart),
            (Transient, &Exit::Killed, Verdict::Restart),
            (Temporary, &Exit::Normal, Verdict::Remove),
            (Temporary, &panicked, Verdict::Remove),
        ];
        for (restart, exit, expected) in table {
            let spent = |is_vital| verdict(restart, exit, is_vital, || false);
            let when_spent = match expected {
                Verdict::Restart => (Verdict::Escalate, Verdict::Abandon),
                _ => (Verdict::Remove, Verdict::Remove),
            };
            assert_eq!(verdict(restart, exit, true, || true), expected, "{restart:?} {exit:?}");
            assert_eq!((spent(true), spent(false)), when_spent, "{restart:?} {exit:?}");
        }
    }
}
