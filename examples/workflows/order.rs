//! A saga: three steps, each with an activity that undoes it.

use std::time::Duration;

use greenroom::{
    Builder,
    workflow::{Activity, ActivityContext, ActivityError, Context, Workflow, WorkflowError},
};
use serde::{Deserialize, Serialize};

const ORDER: Workflow<Order, ()> = Workflow::new("order");

const RESERVE: Activity<Order, ()> = Activity::new("reserve");
const RELEASE: Activity<Order, ()> = Activity::new("release");
const CHARGE: Activity<Order, ()> = Activity::new("charge").start_to_close(Duration::from_secs(30));
const REFUND: Activity<Order, ()> = Activity::new("refund");
const FULFIL: Activity<Order, ()> = Activity::new("fulfil");
const CANCEL_FULFILMENT: Activity<Order, ()> = Activity::new("cancel_fulfilment");

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Order {
    fail_at: Option<String>,
    step_ms: u64,
}

pub fn describe(node: Builder) -> Builder {
    let all = [RESERVE, RELEASE, CHARGE, REFUND, FULFIL, CANCEL_FULFILMENT].into_iter();
    all.fold(node.workflow(ORDER.runs(order)), |node, activity| {
        node.activity(activity, move |ctx, order| act(activity.name(), ctx, order))
    })
}

async fn order(ctx: Context, order: Order) -> Result<(), WorkflowError> {
    ctx.saga(async |saga| {
        saga.step(RESERVE, RELEASE, &order).await?;
        saga.step(CHARGE, REFUND, &order).await?;
        saga.step(FULFIL, CANCEL_FULFILMENT, &order).await
    })
    .await
}

/// A real one would call another system, and give it `ctx.idempotency_key()`.
async fn act(name: &str, ctx: ActivityContext, order: Order) -> Result<(), ActivityError> {
    tokio::time::sleep(Duration::from_millis(order.step_ms)).await;
    match order.fail_at.as_deref() == Some(name) {
        true => Err(ActivityError::fatal(format!("cannot {name} order {}", ctx.workflow_id()))),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use greenroom::workflow::EventKind;

    use super::*;

    #[test]
    fn an_order_that_fails_at_its_last_step_is_undone_although_a_node_dies() {
        let mut cluster = crate::cluster(describe);
        let order = Order { fail_at: Some("fulfil".into()), step_ms: 200 };
        cluster.on(0, async move |node| node.workflow(ORDER, "17").start(&order).await.unwrap());
        cluster.run_for(Duration::from_millis(300));
        cluster.crash(0);
        let (error, history) = cluster.on(1, async |node| {
            let order = node.workflow(ORDER, "17");
            (order.result().await.unwrap_err(), order.history().await.unwrap())
        });
        assert!(error.to_string().ends_with("cannot fulfil order 17"));
        let done = history.events().iter().filter(|it| it.kind() == EventKind::ActivityCompleted);
        let done: Vec<_> = done.map(|it| it.name()).collect();
        assert_eq!(done, ["reserve", "charge", "cancel_fulfilment", "refund", "release"]);
    }
}
