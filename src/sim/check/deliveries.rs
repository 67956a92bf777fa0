//! What sharded actors promise about the messages that they take.

use std::collections::{BTreeMap, BTreeSet};

use super::CheckResult;
use crate::sim::{
    history::{CallOutcome, CallRecord, Delivery, FIRST_ASKER},
    plan::OperationKind,
};

/// Once another activation of its key has taken a message, an activation takes no more.
pub(super) fn one_activation(deliveries: &[Delivery]) -> CheckResult {
    let mut current = BTreeMap::new();
    let mut seen = BTreeSet::new();
    for &Delivery { at, key, activation, .. } in deliveries {
        if current.insert(key, activation) != Some(activation) && !seen.insert((key, activation)) {
            return Err(format!(
                "room {key}: at {at:?} an activation took a message after its successor had"
            ));
        }
    }
    match deliveries.len() {
        0 => Err("no message was delivered".into()),
        count => Ok(format!("{count} messages to {} activations", seen.len())),
    }
}

/// One sender's messages to one key arrive at most once, and in order.
pub(super) fn sender_order(deliveries: &[Delivery]) -> CheckResult {
    let mut last = BTreeMap::new();
    for &Delivery { at, key, sender, number, .. } in deliveries {
        if let Some(before) = last.insert((key, sender), number).filter(|&it| it >= number) {
            return Err(format!(
                "room {key}: at {at:?} it took message {number} of sender {sender} after {before}"
            ));
        }
    }
    match deliveries.len() - last.len() {
        0 => Err("no sender's second message to a room was delivered".into()),
        count => Ok(format!("{count} messages came after their senders' earlier ones")),
    }
}

/// An ask that was answered was handled, and one that was only ever refused was not.
pub(super) fn honest_answers(calls: &[CallRecord], deliveries: &[Delivery]) -> CheckResult {
    let handled: BTreeSet<_> = deliveries.iter().map(|it| it.sender).collect();
    let mut asks = BTreeMap::<_, Vec<_>>::new();
    for call in calls.iter().filter(|it| matches!(it.kind, OperationKind::Play { .. })) {
        asks.entry(call.operation).or_default().push(call.answer);
    }
    for (ask, answers) in &asks {
        match handled.contains(&(FIRST_ASKER + ask)) {
            true if answers.iter().all(|it| *it == CallOutcome::Refused) => {
                return Err(format!("ask {ask} was reported as not delivered, and was handled"));
            }
            false if answers.contains(&CallOutcome::Done) => {
                return Err(format!("ask {ask} was answered, and no room took it"));
            }
            _ => {}
        }
    }
    Ok(format!("{} asks to rooms", asks.len()))
}
