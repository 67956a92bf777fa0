//! Waits for a signal, up to a limit.

use std::time::Duration;

use greenroom::{
    Builder,
    workflow::{Context, Signal, Workflow, WorkflowError},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const APPROVAL: Workflow<Approval, Value> = Workflow::new("approval");
const DECISION: Signal<Value> = Signal::new("decision");

#[derive(Serialize, Deserialize)]
struct Approval {
    timeout_ms: u64,
}

pub fn describe(node: Builder) -> Builder {
    node.workflow(APPROVAL.runs(approval).accepts(DECISION))
}

async fn approval(ctx: Context, approval: Approval) -> Result<Value, WorkflowError> {
    let limit = Duration::from_millis(approval.timeout_ms);
    Ok(ctx.timeout(limit, ctx.signal(DECISION)).await?.unwrap_or("escalated".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_is_the_decision_or_else_an_escalation() {
        crate::cluster(describe).on(0, async |node| {
            let (decided, ignored) = (node.workflow(APPROVAL, "1"), node.workflow(APPROVAL, "2"));
            decided.start(&Approval { timeout_ms: 1000 }).await.unwrap();
            decided.signal(DECISION, &"yes".into()).await.unwrap();
            assert_eq!(ignored.run(&Approval { timeout_ms: 1000 }).await.unwrap(), "escalated");
            assert_eq!(decided.result().await.unwrap(), "yes");
        });
    }
}
