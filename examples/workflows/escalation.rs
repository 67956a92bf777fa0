//! An approval in several steps, over days. Who does not answer is reminded, and then passed over.

use std::{cell::RefCell, rc::Rc};

use greenroom::{
    Builder,
    workflow::{Activity, Context, Query, Signal, Workflow, WorkflowError},
};
use serde::{Deserialize, Serialize};

use crate::DAY;

/// The input is the amount, and the result says whether it was approved.
const EXPENSE: Workflow<u64, bool> = Workflow::new("expense");
const VOTE: Signal<Vote> = Signal::new("vote");
const WAITING_FOR: Query<(), String> = Query::new("waiting_for");
const NOTIFY: Activity<String, ()> = Activity::new("notify");

#[derive(Serialize, Deserialize)]
struct Vote {
    role: String,
    approves: bool,
}

pub fn describe(node: Builder) -> Builder {
    node.workflow(EXPENSE.runs(expense).accepts(VOTE)).activity(NOTIFY, async |_, message| {
        eprintln!("{message}");
        Ok(())
    })
}

async fn expense(ctx: Context, amount: u64) -> Result<bool, WorkflowError> {
    let waiting_for = Rc::new(RefCell::new(String::new()));
    let shown = waiting_for.clone();
    ctx.on_query(WAITING_FOR, move |()| shown.borrow().clone());

    let steps = [["manager", "director"], ["finance", "treasurer"]];
    for roles in &steps[..if amount > 1000 { 2 } else { 1 }] {
        let mut decision = None;
        for role in roles {
            waiting_for.replace(role.to_string());
            decision = ask(&ctx, role).await?;
            if decision.is_some() {
                break;
            }
        }
        if decision != Some(true) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Gives `role` two days, and one more after a reminder.
async fn ask(ctx: &Context, role: &str) -> Result<Option<bool>, WorkflowError> {
    for (message, days) in [("please decide", 2), ("last day", 1)] {
        ctx.activity(NOTIFY, &format!("{role}: {message}")).await?;
        let own_vote = async {
            loop {
                let vote = ctx.signal(VOTE).await?;
                if vote.role == role {
                    return Ok(vote.approves);
                }
            }
        };
        if let Some(approves) = ctx.timeout(DAY * days, own_vote).await? {
            return Ok(Some(approves));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use greenroom::workflow::{Event, Rehearsal};

    use super::*;

    fn claim(amount: u64) -> Rehearsal<u64, bool> {
        Rehearsal::new(EXPENSE, expense).activity(NOTIFY, |_| Ok(())).start(&amount)
    }

    #[test]
    fn a_silent_manager_is_passed_over_and_a_large_amount_needs_finance_too() {
        let (mut expense, yes) =
            (claim(5000), |role: &str| Vote { role: role.into(), approves: true });
        expense.advance(DAY * 4);
        expense.signal(VOTE, &yes("manager"));
        assert_eq!(expense.query(WAITING_FOR, &()), "director");
        expense.signal(VOTE, &yes("director"));
        expense.signal(VOTE, &yes("finance"));
        assert_eq!(expense.outcome(), Some(Ok(true)));
        let sent: Vec<String> =
            expense.history().events().iter().filter_map(Event::value).collect();
        let asked = [
            "manager: please decide",
            "manager: last day",
            "director: please decide",
            "finance: please decide",
        ];
        assert_eq!(sent, asked);
    }

    #[test]
    fn an_expense_that_nobody_answers_is_refused_after_six_days() {
        let mut expense = claim(50);
        assert_eq!((expense.finish(), expense.elapsed()), (Ok(false), DAY * 6));
    }
}
