//! Makes a plan's calls, retries them as a careful client would, and records every attempt.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, time::Duration};

use super::specimen;
use crate::sim::{
    Simulation,
    history::{Answer, Call},
    plan::{Operation, Plan, Request},
    simulation,
    world::World,
};

const RETRY_AFTER: Duration = Duration::from_millis(50);

pub(super) struct Clients<'a> {
    simulation: &'a Simulation,
    planned: &'a [Operation],
    /// By the time at which each is due, and its id.
    waiting: BTreeMap<(Duration, u64), Errand>,
    /// By id, with the record of the attempt so far.
    in_flight: BTreeMap<u64, (Call, Errand)>,
    answers: Rc<RefCell<Vec<(u64, Answer)>>>,
    calls: Vec<Call>,
    next_id: u64,
    owed: usize,
}

struct Errand {
    operation: Operation,
    /// `via` is the one node that it may go through.
    is_pinned: bool,
}

/// Reports an attempt's end, even if its node dies under it.
struct Receipt {
    id: u64,
    answer: Answer,
    answers: Rc<RefCell<Vec<(u64, Answer)>>>,
}

impl Receipt {
    fn close(mut self, answer: Answer) {
        self.answer = answer;
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.answers.borrow_mut().push((self.id, self.answer));
    }
}

impl Errand {
    fn is_retried(&self) -> bool {
        self.is_pinned || matches!(self.operation.request, Request::Add { .. } | Request::Get)
    }
}

impl<'a> Clients<'a> {
    pub(super) fn new(plan: &'a Plan, simulation: &'a Simulation) -> Self {
        let (waiting, in_flight, answers, calls, owed) = Default::default();
        let planned = &plan.operations[..];
        let next_id = plan.operations.len() as u64;
        Self { simulation, planned, waiting, in_flight, answers, calls, next_id, owed }
    }

    /// The operations that are retried, that have begun, and have no answer yet.
    pub(super) fn owed(&self) -> usize {
        self.owed
    }

    pub(super) fn is_idle(&self) -> bool {
        self.in_flight.is_empty() && self.waiting.is_empty()
    }

    /// Has `node` make a call until it is answered.
    pub(super) fn insist(&mut self, node: usize, (key, request): (usize, Request), at: Duration) {
        let operation = Operation { id: self.next_id, at, via: node, key, request };
        self.next_id += 1;
        self.queue(at, Errand { operation, is_pinned: true });
    }

    pub(super) fn send(&mut self, world: &World, now: Duration) {
        while let Some((first, rest)) = self.planned.split_first().filter(|it| it.0.at <= now) {
            self.planned = rest;
            self.queue(first.at, Errand { operation: first.clone(), is_pinned: false });
        }
        while let Some(due) = self.waiting.first_entry().filter(|it| it.key().0 <= now) {
            let errand = due.remove();
            let Operation { id, via, key, request, .. } = errand.operation.clone();
            let mut nodes = world.running();
            nodes.retain(|&node| !errand.is_pinned || node == via);
            // Where no node runs, any will refuse.
            let via = nodes.get(via % nodes.len().max(1)).copied();
            let via = via.unwrap_or(errand.operation.via % world.hosts.len());
            self.attempt(world, via, errand.operation.clone());
            let began = now;
            let ended = now;
            let answer = Answer::Unknown;
            let call = Call { operation: id, via, key, request, began, ended, answer };
            self.in_flight.insert(id, (call, errand));
        }
    }

    pub(super) fn collect(&mut self, world: &World, now: Duration) {
        for (id, answer) in self.answers.take() {
            let (call, mut errand) = self.in_flight.remove(&id).expect("it was sent");
            world.network.lock().trace.update(format!("{id} {now:?} {answer:?}").as_bytes());
            self.calls.push(Call { ended: now, answer, ..call });
            let is_retried = errand.is_retried();
            let Operation { via, request, .. } = &mut errand.operation;
            let is_repeated = match request {
                Request::Add { repeat, .. } if answer.is_success() => std::mem::take(repeat),
                _ => false,
            };
            self.owed -= usize::from(is_retried);
            if is_repeated || is_retried && !answer.is_success() {
                *via += usize::from(!errand.is_pinned);
                self.queue(now + RETRY_AFTER, errand);
            }
        }
    }

    /// An attempt that is still open may have had its effect.
    pub(super) fn finish(mut self) -> Vec<Call> {
        self.calls.extend(self.in_flight.into_values().map(|(call, _)| call));
        self.calls
    }

    fn queue(&mut self, due: Duration, errand: Errand) {
        self.owed += usize::from(errand.is_retried());
        self.waiting.insert((due, errand.operation.id), errand);
    }

    fn attempt(&self, world: &World, via: usize, operation: Operation) {
        let Operation { id, key, request, .. } = operation;
        let host = &world.hosts[via];
        let receipt = Receipt { id, answer: Answer::Unknown, answers: self.answers.clone() };
        if !host.is_running() {
            return receipt.close(Answer::Refused);
        }
        if let Request::Custom { workload, seed } = &request {
            let operate = self.simulation.workloads.get(&**workload).cloned();
            let operate = operate.unwrap_or_else(|| panic!("there is no workload `{workload}`"));
            let operation = simulation::Operation { id, key, random: *seed };
            return host.spawn(async move |node| {
                receipt.close(
                    operate(node, operation).await.map_or(Answer::Unknown, |()| Answer::Done),
                );
            });
        }
        let sender = via as u64 * 1_000_000 + host.starts;
        // Counts the attempts so far, which start in the order in which they are spawned.
        let number = (self.calls.len() + self.in_flight.len()) as u64;
        host.spawn(async move |node| {
            receipt.close(specimen::call(&node, id, key, request, (sender, number)).await);
        });
    }
}
