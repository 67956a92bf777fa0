//! Compares what each party has sent with what was taken and what is parked: first as the faults
//! have left it, and then after the operator has repaired everything.

use std::{collections::BTreeSet, ops::Range};

use futures_util::future::try_join_all;

use super::{
    RECEIVERS, SharedObservations, calls,
    operator::{self, Listed},
    party::{self, Numbered, Party, PartyCommand, Poison, Remedy, Sent},
};
use crate::{entity::Durable, node::Node};

/// So that no seed passes for lack of poison: the culprit has one parked at the hot receiver before
/// the witness sends to it.
const CULPRIT: &str = "culprit";
const WITNESS: &str = "witness";
const LAST_POISON: Poison = Poison { id: u64::MAX, panics: true, remedy: Remedy::CureAndRetry };

/// Every message has arrived, unless it is poison or behind its own sender's poison.
pub(super) async fn while_parked(node: Node, observed: SharedObservations) -> Result<(), String> {
    let send_once = async |from: &str, poison| {
        observed.lock().senders.insert(from.into());
        let send = PartyCommand::Send { to: RECEIVERS[0].into(), count: 3, poison };
        let sent = node.sharded::<Durable<Party>>(from).keyed("once").ask(send).await;
        sent.map_err(|error| format!("{from}: {error}"))
    };
    send_once(CULPRIT, Some(LAST_POISON)).await?;
    let parked = operator::list(&node).await?;
    if !parked.iter().any(|it| it.message.from == CULPRIT) {
        return Err("a message that panics is not parked".into());
    }
    send_once(WITNESS, None).await?;
    calls::check_withdrawals(&node, &parked, &observed).await?;
    compare(&node, &parked, &observed).await
}

/// Nothing is parked, and every message has arrived but those that the operator has discarded.
pub(super) async fn after_repair(node: Node, observed: SharedObservations) -> Result<(), String> {
    operator::repair(&node, &observed, || true).await?;
    match operator::list(&node).await?.first() {
        Some(Listed { to, message, .. }) => Err(format!("{message:?} is still parked at {to}")),
        None => compare(&node, &[], &observed).await,
    }
}

async fn compare(
    node: &Node,
    parked: &[Listed],
    observed: &SharedObservations,
) -> Result<(), String> {
    let names = Vec::from_iter(observed.lock().senders.iter().cloned());
    let senders = try_join_all(names.iter().map(|name| party::read(node, name))).await?;
    let discarded = observed.lock().discarded.clone();
    for to in RECEIVERS {
        let receiver = party::read(node, to).await?;
        for (from, sender) in names.iter().zip(&senders) {
            let sent = sender.sent.get(to).cloned().unwrap_or_default();
            let taken = receiver.taken.get(from).map_or(&[][..], Vec::as_slice);
            let own = parked.iter().filter(|it| it.to == to && it.message.from == *from);
            let own: Vec<_> = own.map(|it| it.message.clone()).collect();
            judge(&sent, taken, &own, &discarded)
                .map_err(|why| format!("{from} to {to}: {why}"))?;
        }
    }
    Ok(())
}

/// Of one sender and one receiver. `discarded` has the ids of poisons.
fn judge(
    sent: &Sent,
    taken: &[Range<u64>],
    parked: &[Numbered],
    discarded: &BTreeSet<u64>,
) -> Result<(), String> {
    if let Some(first) = parked.first().filter(|it| it.poison.is_none()) {
        return Err(format!("message {} is parked behind no poison of its sender", first.number));
    }
    let parked: Vec<_> = parked.iter().map(|it| it.number).collect();
    let is_due = |number: &u64| match sent.doomed.get(number) {
        Some(poison) => parked.contains(number) || !discarded.contains(poison),
        None => true,
    };
    let found = taken.iter().cloned().flatten().chain(parked.iter().copied());
    if found.eq((0..sent.count).filter(is_due)) {
        return Ok(());
    }
    let gone: Vec<_> = (0..sent.count).filter(|number| !is_due(number)).collect();
    Err(format!(
        "of {} messages, {gone:?} were discarded; it took {taken:?}, and {parked:?} are parked",
        sent.count
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::{Scenario, Simulation};

    #[test]
    fn poison_and_floods_pass_their_checks_through_a_crash() {
        let text = "duration = '4s'\nworkload = [{kind = 'messages', rate = 25, keys = 4}]\n\
                    fault = [{at = '2s', kind = 'crash', for = '1s'}]\n\
                    settings.cluster.shards = 3\nexpect.recovery = '20s'";
        let report = Simulation::default().run(&Scenario::parse("test", text, &[]).unwrap(), 1);
        assert!(report.passed, "{report}");
        assert!(report.checks.iter().any(|check| check.name.starts_with("poison_holds_up")));
    }

    #[test]
    #[expect(clippy::single_range_in_vec_init, reason = "they are lists of runs")]
    fn the_check_notices_each_way_in_which_messages_can_go_wrong() {
        // Of five messages, the third has the poison 7.
        let sent = Sent { count: 5, doomed: [(2, 7)].into() };
        let poison = Poison { id: 7, panics: false, remedy: Remedy::Discard };
        let is_right = |taken: &[Range<u64>], parked: &[u64], is_discarded: bool| {
            let message = |&number: &u64| Numbered {
                from: String::new(),
                number,
                poison: (number == 2).then_some(poison),
            };
            let parked: Vec<_> = parked.iter().map(message).collect();
            judge(&sent, taken, &parked, &is_discarded.then_some(7).into_iter().collect()).is_ok()
        };
        assert!(is_right(&[0..2], &[2, 3, 4], false));
        assert!(is_right(&[0..2], &[2, 3, 4], true), "a discard may have failed");
        assert!(is_right(&[0..2, 3..5], &[], true));

        assert!(!is_right(&[0..2, 3..5], &[], false), "dropped by itself");
        assert!(!is_right(&[0..5], &[], true), "applied after its discard");
        assert!(!is_right(&[0..2, 3..5], &[2], false), "overtaken");
        assert!(!is_right(&[0..2], &[2, 4], false), "lost while parked");
        assert!(!is_right(&[0..1], &[1, 2, 3, 4], false), "parked for another's fault");
        assert!(!is_right(&[0..2, 3..4], &[], true), "lost");
        assert!(!is_right(&[0..2, 1..2, 3..5], &[], true), "twice");
        assert!(!is_right(&[0..2, 4..5, 3..4], &[], true), "out of order");
    }
}
