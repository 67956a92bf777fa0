//! A saga of three activities, each of which adds one to its number.

use greenroom::{
    Builder,
    workflow::{Activity, Context, Workflow, WorkflowError},
};

pub const SAGA: Workflow<u64, u64> = Workflow::new("saga");

/// Each step, and what undoes it.
pub const STEPS: [[Activity<u64, u64>; 2]; 3] = [
    [Activity::new("hold"), Activity::new("undo_hold")],
    [Activity::new("pay"), Activity::new("undo_pay")],
    [Activity::new("ship"), Activity::new("undo_ship")],
];

async fn saga(ctx: Context, mut number: u64) -> Result<u64, WorkflowError> {
    ctx.saga(async |saga| {
        for [action, compensation] in STEPS {
            number = saga.step(action, compensation, &number).await?;
        }
        Ok(number)
    })
    .await
}

/// Each activity shows `observe` its result.
pub fn describe(node: Builder, observe: fn(u64)) -> Builder {
    let step = move |_, number: u64| async move {
        observe(number + 1);
        Ok(number + 1)
    };
    let activities = STEPS.into_iter().flatten();
    activities.fold(node.workflow(SAGA.runs(saga)), |node, it| node.activity(it, step))
}
