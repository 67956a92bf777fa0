//! A supervisor's task: it decides what follows each exit, and stops and starts children in order.

use std::{collections::BTreeSet, future::pending, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until, timeout};

use super::{
    Exit, Restart, RestartOutcome, StopRequest, Strategy,
    control::{Control, Phase},
    restarts::{Intensity, RestartBudget},
    supervisor_state::{Child, ChildGuard, SupervisorState},
    system::System,
};

/// An actor enforces its own deadline. One that is this much later still has a blocked scheduler,
/// and its supervisor goes on without it.
pub(super) const BLOCKED_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq)]
enum RestartDecision {
    /// End the child, and nothing else.
    Remove,
    /// The same, for a child that should have run.
    Abandon,
    Restart,
    /// The supervisor, or the child's partition, fails itself.
    Escalate,
}

/// `is_vital`: whether the supervisor fails when it cannot keep this child running.
fn decide(
    restart: Restart,
    exit: &Exit,
    is_vital: bool,
    spend: impl FnOnce() -> bool,
) -> RestartDecision {
    match (restart, exit) {
        (Restart::Temporary, _) | (Restart::Transient, Exit::Normal) => RestartDecision::Remove,
        _ if spend() => RestartDecision::Restart,
        _ if is_vital => RestartDecision::Escalate,
        _ => RestartDecision::Abandon,
    }
}

pub(super) struct Supervision {
    system: Arc<System>,
    state: Arc<SupervisorState>,
    /// `None` for the root, which also counts each child's restarts apart.
    guard: Option<ChildGuard>,
    intensity: Intensity,
    budget: RestartBudget,
    /// Children to start. Those with the same time start in order, each when the last is up.
    due: BTreeSet<(Instant, u64)>,
    /// The child that was started last and is not up yet, with the time at which it was due.
    starting: Option<(Instant, Arc<Control>)>,
}

impl Supervision {
    pub(super) fn new(
        system: &Arc<System>,
        state: &Arc<SupervisorState>,
        guard: Option<ChildGuard>,
        intensity: Option<Intensity>,
    ) -> Self {
        Self {
            system: Arc::clone(system),
            state: Arc::clone(state),
            guard,
            intensity: intensity.unwrap_or(system.default_intensity()),
            budget: RestartBudget::default(),
            due: BTreeSet::new(),
            starting: None,
        }
    }

    pub(super) async fn run(mut self) {
        let control = Arc::clone(&self.state.control);
        let exit = loop {
            let exit = self.supervise().await;
            self.state.set_closed(true);
            let (_, request) = control.read();
            let child = match &self.guard {
                Some(ChildGuard(child)) if !request.is_some_and(StopRequest::is_final) => {
                    Arc::clone(child)
                }
                _ => break exit,
            };
            self.halt_from(0, Instant::now()).await;
            if control.conclude(&exit, true).is_none() {
                child.report_down();
            }
            let goes_on = control.until(|now| match (&now.phase, now.request) {
                (_, Some(request)) if request.is_final() => Some(false),
                (Phase::Starting, _) => Some(true),
                _ => None,
            });
            if !goes_on.await {
                break exit;
            }
            self.budget = RestartBudget::default();
            self.state.set_closed(false);
        };
        for child in self.state.children_from(0).iter().rev() {
            self.stop(child, StopRequest::Stop).await;
        }
        match &self.guard {
            Some(guard) => guard.end(exit),
            None => control.end(exit),
        }
    }

    /// Runs until it is asked to stop, or it gives up.
    async fn supervise(&mut self) -> Exit {
        let state = Arc::clone(&self.state);
        let mut is_up = false;
        loop {
            if !is_up && self.due.is_empty() && self.starting.is_none() {
                is_up = true;
                state.control.set_up();
            }
            tokio::select! {
                biased;
                _ = state.control.next_request() => return Exit::Normal,
                id = state.next_down() => {
                    if let Some(child) = state.child(id)
                        && !self.handle_exit(&child).await
                    {
                        return Exit::Escalated(child.label());
                    }
                }
                () = self.start_next() => {}
            }
        }
    }

    /// Says whether the supervisor goes on.
    async fn handle_exit(&mut self, child: &Child) -> bool {
        let (Phase::Down(exit), None) = child.control.read() else { return true };
        self.starting.take_if(|(_, starting)| starting.id == child.control.id);
        let now = Instant::now();
        let is_vital = self.guard.is_some() || child.critical;
        let decision = decide(child.restart, &exit, is_vital, || self.spend_restart(child, now));
        let label = child.label();
        if matches!(decision, RestartDecision::Abandon | RestartDecision::Escalate) {
            tracing::error!(child = label, "gave up on a child that keeps failing: it {exit}");
        }
        match decision {
            RestartDecision::Remove | RestartDecision::Abandon => {
                if decision == RestartDecision::Abandon || *exit != Exit::Normal {
                    self.system.report_outcome(RestartOutcome::GivenUp, &label, &exit);
                }
                child.control.request(StopRequest::Stop);
            }
            RestartDecision::Escalate => {
                child.record_restart(&exit);
                self.system.report_outcome(RestartOutcome::GivenUp, &label, &exit);
                return self.halt_partition(child, now);
            }
            RestartDecision::Restart => {
                child.record_restart(&exit);
                self.system.report_outcome(RestartOutcome::Restarted, &label, &exit);
                let random = self.system.env.random();
                let due = child.history().restart_at(child.backoff(), now, random);
                match self.state.strategy {
                    Strategy::OneForOne => _ = self.due.insert((due, child.control.id)),
                    Strategy::OneForAll => self.halt_from(0, due).await,
                    Strategy::RestForOne => self.halt_from(child.control.id, due).await,
                }
            }
        }
        true
    }

    /// Whether the budget that applies has a restart left: the child's own under the root, and
    /// otherwise its partition's or this supervisor's.
    fn spend_restart(&mut self, child: &Child, now: Instant) -> bool {
        if self.guard.is_none() {
            return child.history().budget.spend(self.intensity, now);
        }
        let in_partition = self.state.partitions(|it| it.spend(child.key, now));
        in_partition.unwrap_or_else(|| self.budget.spend(self.intensity, now))
    }

    /// How to stop a child along with a sibling that failed. It is started again at `due`, unless
    /// it is temporary.
    fn halt_until(&mut self, child: &Child, due: Instant) -> StopRequest {
        if child.restart == Restart::Temporary {
            return StopRequest::Stop;
        }
        self.due.insert((due, child.control.id));
        StopRequest::Halt
    }

    /// Takes down the partition of `culprit`, and says whether it has one. It waits for nobody to
    /// stop, since that would hold up the other partitions.
    fn halt_partition(&mut self, culprit: &Child, now: Instant) -> bool {
        let state = Arc::clone(&self.state);
        let key = culprit.key;
        let escalated = state.partitions(|it| it.escalate(key, now, self.system.env.random()));
        let Some((due, children)) = escalated else { return false };
        self.due.insert((due, culprit.control.id));
        let mut bystanders = 0;
        for child in children.into_iter().filter_map(|id| state.child(id)) {
            // The others are down already, are stopping, or hold no state yet.
            if child.control.read() != (Phase::Up, None) {
                continue;
            }
            bystanders += 1;
            child.control.request(self.halt_until(&child, due));
        }
        state.partitions(|it| it.count(key, |status| status.bystanders += bystanders));
        true
    }

    /// Stops the children from `first` on, last first, to start them again at `due`.
    async fn halt_from(&mut self, first: u64, due: Instant) {
        self.due.retain(|&(_, id)| id < first);
        self.starting.take_if(|(_, starting)| starting.id >= first);
        for child in self.state.children_from(first).iter().rev() {
            let request = self.halt_until(child, due);
            self.stop(child, request).await;
        }
        self.state.forget_exits_from(first);
    }

    async fn stop(&self, child: &Child, request: StopRequest) {
        child.control.request(request);
        let stopped = child.control.until(|now| match now.phase {
            Phase::Ended(_) => Some(()),
            Phase::Down(_) if !request.is_final() => Some(()),
            _ => None,
        });
        if child.control.location.is_none() {
            // A supervisor or a pool is bounded by the deadlines of its own children.
            return stopped.await;
        }
        let limit = child.stop_timeout().unwrap_or(self.system.config.stop_timeout);
        if timeout(limit.saturating_add(BLOCKED_AFTER), stopped).await.is_err() {
            tracing::error!(child = child.label(), "a child cannot stop: its scheduler is blocked");
        }
    }

    /// Takes one step towards starting what is due. Safe to cancel.
    async fn start_next(&mut self) {
        let next = self.due.first().copied();
        if let Some((group, control)) = &self.starting {
            // A child that failed on its own need not wait for another that did.
            let is_alone = self.state.strategy == Strategy::OneForOne;
            if !is_alone || next.is_none_or(|(due, _)| due == *group) {
                // If it fails instead, `handle_exit` ends this wait.
                control
                    .until(|now| matches!(now.phase, Phase::Up | Phase::Ended(_)).then_some(()))
                    .await;
            }
            self.starting = None;
            return;
        }
        let Some((due, id)) = next else { return pending().await };
        if due > Instant::now() {
            sleep_until(due).await;
        }
        self.due.pop_first();
        let Some(child) = self.state.child(id) else { return };
        match self.state.partitions(|it| it.down_until(child.key, Instant::now())) {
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
            (Permanent, &Exit::Normal, RestartDecision::Restart),
            (Permanent, &panicked, RestartDecision::Restart),
            (Transient, &Exit::Normal, RestartDecision::Remove),
            (Transient, &panicked, RestartDecision::Restart),
            (Transient, &Exit::Killed, RestartDecision::Restart),
            (Temporary, &Exit::Normal, RestartDecision::Remove),
            (Temporary, &panicked, RestartDecision::Remove),
        ];
        for (restart, exit, expected) in table {
            let spent = |is_vital| decide(restart, exit, is_vital, || false);
            let when_spent = match expected {
                RestartDecision::Restart => (RestartDecision::Escalate, RestartDecision::Abandon),
                _ => (RestartDecision::Remove, RestartDecision::Remove),
            };
            assert_eq!(decide(restart, exit, true, || true), expected, "{restart:?} {exit:?}");
            assert_eq!((spent(true), spent(false)), when_spent, "{restart:?} {exit:?}");
        }
    }
}
