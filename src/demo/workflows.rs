//! The workflows `order`, `short_order` and `approval`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Builder,
    workflow::{
        Activity, ActivityContext, ActivityError, Context, Signal, Workflow, WorkflowError,
    },
};

const ORDER: Workflow<OrderInput, String> = Workflow::new("order");
const SHORT_ORDER: Workflow<OrderInput, String> = Workflow::new("short_order");
const APPROVAL: Workflow<ApprovalInput, Value> = Workflow::new("approval");
const DECISION: Signal<Value> = Signal::new("decision");

/// The least that a workflow can have, so that the data of a long run levels off.
pub(crate) const SHORT_RETENTION: Duration = Duration::from_secs(60);

type Step = Activity<OrderInput, ()>;

/// Each step of an order, and what undoes it.
const STEPS: [(StepName, Step, Step); 3] = [
    (StepName::Reserve, Activity::new("reserve"), Activity::new("release")),
    (StepName::Charge, Activity::new("charge"), Activity::new("refund")),
    (StepName::Fulfil, Activity::new("fulfil"), Activity::new("cancel_fulfilment")),
];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct OrderInput {
    /// This step fails for good.
    fail_at: Option<StepName>,
    /// What each activity takes.
    #[serde(default)]
    step_ms: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StepName {
    Reserve,
    Charge,
    Fulfil,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ApprovalInput {
    timeout_ms: u64,
}

pub(super) fn describe(node: Builder) -> Builder {
    let node = node
        .workflow(ORDER.runs(order))
        .workflow(SHORT_ORDER.runs(order).retention(SHORT_RETENTION))
        .workflow(APPROVAL.runs(approval).accepts(DECISION));
    STEPS.into_iter().fold(node, |node, (name, action, compensation)| {
        let act = async move |ctx: ActivityContext, order: OrderInput| {
            let must_fail = order.fail_at == Some(name);
            work(ctx, order).await?;
            match must_fail {
                true => Err(ActivityError::fatal(format!("{} failed, as asked", action.name()))),
                false => Ok(()),
            }
        };
        node.activity(action, act).activity(compensation, work)
    })
}

async fn order(ctx: Context, order: OrderInput) -> Result<String, WorkflowError> {
    ctx.saga(async |saga| {
        for (_, action, compensation) in STEPS {
            saga.step(action, compensation, &order).await?;
        }
        Ok("fulfilled".into())
    })
    .await
}

async fn work(_: ActivityContext, order: OrderInput) -> Result<(), ActivityError> {
    if order.step_ms > 0 {
        tokio::time::sleep(Duration::from_millis(order.step_ms.into())).await;
    }
    Ok(())
}

async fn approval(ctx: Context, approval: ApprovalInput) -> Result<Value, WorkflowError> {
    let limit = Duration::from_millis(approval.timeout_ms);
    let decision = ctx.timeout(limit, ctx.signal(DECISION)).await?;
    Ok(decision.unwrap_or_else(|| "escalated".into()))
}
