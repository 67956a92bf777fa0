//! Fan-out and fan-in over many items. Children keep each history short, and buffered streams bound
//! what runs at once.

use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};
use greenroom::{
    Builder,
    workflow::{Activity, Context, Workflow, WorkflowError},
};

/// Adds up the squares of the numbers below its input.
const REPORT: Workflow<u64, u64> = Workflow::new("report");
const BATCH: Workflow<Range<u64>, u64> = Workflow::new("batch");
const SQUARE: Activity<u64, u64> = Activity::new("square");

const BATCH_ITEMS: u64 = 250;
const BATCHES_AT_ONCE: usize = 8;
const ITEMS_AT_ONCE: usize = 10;

pub fn describe(node: Builder) -> Builder {
    workflows(node).activity(SQUARE, async |_, number: u64| Ok(number.saturating_mul(number)))
}

fn workflows(node: Builder) -> Builder {
    node.workflow(REPORT.runs(report)).workflow(BATCH.runs(batch))
}

async fn report(ctx: Context, items: u64) -> Result<u64, WorkflowError> {
    let batches = (0..items).step_by(BATCH_ITEMS as usize).map(|first| {
        let id = format!("{}-{first}", ctx.id());
        ctx.child(BATCH, &id, &(first..items.min(first + BATCH_ITEMS)))
    });
    stream::iter(batches).buffer_unordered(BATCHES_AT_ONCE).try_fold(0, add).await
}

async fn batch(ctx: Context, items: Range<u64>) -> Result<u64, WorkflowError> {
    let squares = items.map(|item| ctx.activity(SQUARE, &item));
    stream::iter(squares).buffer_unordered(ITEMS_AT_ONCE).try_fold(0, add).await
}

async fn add(sum: u64, more: u64) -> Result<u64, WorkflowError> {
    sum.checked_add(more).ok_or_else(|| WorkflowError::new("the sum is too large"))
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
        time::Duration,
    };

    use greenroom::workflow::TaskQueueSpec;

    use super::*;

    #[test]
    fn ten_thousand_items_are_added_up_and_at_most_eighty_run_at_once() {
        static RUNNING: AtomicUsize = AtomicUsize::new(0);
        static MOST: AtomicUsize = AtomicUsize::new(0);
        let mut cluster = crate::cluster(|node| {
            let node = workflows(node).task_queue(TaskQueueSpec::new("default").workers(100, 100));
            node.activity(SQUARE, async |_, number: u64| {
                MOST.fetch_max(RUNNING.fetch_add(1, Relaxed) + 1, Relaxed);
                tokio::time::sleep(Duration::from_millis(20)).await;
                RUNNING.fetch_sub(1, Relaxed);
                Ok(number * number)
            })
        });
        let sum =
            cluster.on(0, async |node| node.workflow(REPORT, "r").run(&10_000).await.unwrap());
        assert_eq!(sum, (0..10_000).map(|number| number * number).sum::<u64>());
        assert!((41..=BATCHES_AT_ONCE * ITEMS_AT_ONCE).contains(&MOST.load(Relaxed)), "{MOST:?}");
    }
}
