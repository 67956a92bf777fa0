//! What sharded actors promise about the messages that they take.

use std::collections::{BTreeMap, BTreeSet};

use super::Verdict;
use crate::sim::history::Delivery;

/// Once another activation of its key has taken a message, an activation takes no more.
pub(super) fn one_activation(deliveries: &[Delivery]) -> Verdict {
    let (mut current, mut seen) = (BTreeMap::new(), BTreeSet::new());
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
pub(super) fn sender_order(deliveries: &[Delivery]) -> Verdict {
    let mut last = BTreeMap::new();
    for &Delivery { at, key, sender, number, .. } in deliveries {
        if let Some(before) = last.insert((key, sender), number).filter(|&it| it >= number) {
            return Err(format!(
                "room {key}: at {at:?} it took message {number} of sender {sender} after {before}"
            ));
        }
    }
    Ok(format!("{} pairs of a sender and a room", last.len()))
}
