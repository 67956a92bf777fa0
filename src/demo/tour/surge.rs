//! Many callers come at once: the pool grows until none waits, and shrinks when they have gone.

use super::{
    Audience, Error, Progress, Tour,
    callers::{CallTotals, Callers},
};
use crate::{
    Node,
    actor::Async,
    demo::{
        effort::Millis,
        jobs::{self, Run, Worker},
    },
    pool,
};

const CALLERS: u32 = 64;
const JOB: Millis = Millis(50);

fn status(node: &Node) -> pool::Status {
    node.pools().status().into_iter().find(|pool| pool.name == jobs::NAME).unwrap_or_default()
}

fn state(pool: &pool::Status) -> String {
    format!("{} workers, {} busy; {} jobs wait", pool.workers, pool.busy, pool.queued)
}

impl<A: Audience> Tour<A> {
    pub(super) async fn surge(&mut self) -> Result<String, Error> {
        let node = self.cluster.oldest();
        let pool = node.pools().lookup::<Async<Worker>>(jobs::NAME).ok_or("there is no pool")?;
        let at_rest = status(&node).workers;
        let mut callers = Callers::default();
        for _ in 0..CALLERS {
            let pool = pool.clone();
            callers.add(move || pool.ask(Run { sleep_ms: Some(JOB), ..Run::default() }));
        }
        self.audience.event(&format!(
            "{CALLERS} callers send jobs of {} ms to node {}",
            JOB.0,
            node.name()
        ));

        // Each caller has been answered twice more, so no call of the backlog is still to count.
        let mut rounds = async |from: CallTotals, workers: usize| {
            let look = async |node: &Node| match (status(node), callers.totals()) {
                (pool, now) if pool.workers >= workers && now.calls >= from.calls + 2 * CALLERS => {
                    Progress::Break(now)
                }
                (pool, _) => Progress::Continue(state(&pool)),
            };
            self.until("the pool to grow", look).await
        };
        let grown = rounds(CallTotals::default(), CALLERS as usize * 3 / 4).await?;
        let drained = rounds(grown, 0).await?;
        let steady = rounds(drained, 0).await?;
        let peak = status(&node).workers;
        callers.finish().await?;
        self.audience.event(&format!("the callers leave, after {} jobs", status(&node).completed));

        let after = self.until("the pool to shrink", async |node| match status(node) {
            pool if pool.workers == at_rest => Progress::Break(pool.workers),
            pool => Progress::Continue(state(&pool)),
        });
        Ok(format!(
            "workers {at_rest} → {peak} → {}; a call took {} ms while it grew, then {} ms",
            after.await?,
            grown.mean_ms_since(CallTotals::default()),
            steady.mean_ms_since(drained),
        ))
    }
}
