//! A workflow that stands for one thing for years, written as a state machine. Its whole state is
//! its input, so it can continue as new between any two transitions.

use std::{
    cell::Cell,
    rc::Rc,
    time::{Duration, SystemTime},
};

use greenroom::{
    Builder,
    workflow::{Activity, Context, Query, Signal, Workflow, WorkflowError},
};
use serde::{Deserialize, Serialize};

use crate::DAY;

/// The result is the number of payments.
const SUBSCRIPTION: Workflow<Account, u32> = Workflow::new("subscription");
const REQUEST: Signal<Request> = Signal::new("request");
const ACCOUNT: Query<(), Account> = Query::new("account");
const BILL: Activity<u32, ()> = Activity::new("bill").attempts(3);

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Account {
    state: State,
    payments: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    #[default]
    Due,
    PaidUntil(SystemTime),
    Paused,
    Ended,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Pause,
    Resume,
    End,
}

pub fn describe(node: Builder) -> Builder {
    let node = node.workflow(SUBSCRIPTION.runs(subscription).accepts(REQUEST));
    node.activity(BILL, async |ctx, payment| {
        eprintln!(
            "payment {payment} of {}, under the key {}",
            ctx.workflow_id(),
            ctx.idempotency_key()
        );
        Ok(())
    })
}

async fn subscription(ctx: Context, account: Account) -> Result<u32, WorkflowError> {
    let account = Rc::new(Cell::new(account));
    let shown = account.clone();
    ctx.on_query(ACCOUNT, move |()| shown.get());
    loop {
        let Account { state, mut payments } = account.get();
        let state = match state {
            State::Ended => return Ok(payments),
            _ if ctx.should_continue_as_new() => {
                return ctx.continue_as_new(SUBSCRIPTION, &account.get()).await;
            }
            State::Due => match ctx.activity(BILL, &(payments + 1)).await {
                Ok(()) => {
                    payments += 1;
                    State::PaidUntil(ctx.now() + DAY * 30)
                }
                Err(error) if ctx.is_cancelled() => return Err(error),
                Err(_) => State::Paused,
            },
            State::PaidUntil(end) => {
                let left = end.duration_since(ctx.now()).unwrap_or(Duration::ZERO);
                match ctx.timeout(left, ctx.signal(REQUEST)).await? {
                    None => State::Due,
                    Some(Request::Pause) => State::Paused,
                    Some(Request::Resume) => state,
                    Some(Request::End) => State::Ended,
                }
            }
            State::Paused => match ctx.signal(REQUEST).await? {
                Request::Pause => state,
                Request::Resume => State::Due,
                Request::End => State::Ended,
            },
        };
        account.set(Account { state, payments });
    }
}

#[cfg(test)]
mod tests {
    use greenroom::workflow::{ActivityError, Rehearsal};

    use super::*;

    #[test]
    fn it_bills_for_years_pauses_when_a_card_is_declined_and_keeps_its_history_short() {
        let mut attempts = 0;
        let bill = move |payment| {
            attempts += u32::from(payment == 25);
            if (1..=3).contains(&attempts) {
                Err(ActivityError::retryable("declined"))
            } else {
                Ok(())
            }
        };
        let mut it = Rehearsal::new(SUBSCRIPTION, subscription)
            .activity(BILL, bill)
            .start(&Account::default());
        it.advance(DAY * 365 * 3);
        assert_eq!(it.query(ACCOUNT, &()), Account { state: State::Paused, payments: 24 });
        (0..5000).for_each(|_| it.signal(REQUEST, &Request::Resume));
        assert!(it.history().events().len() < 10_010);
        it.advance(DAY * 45);
        it.signal(REQUEST, &Request::End);
        assert_eq!(it.outcome(), Some(Ok(26)));
    }
}
