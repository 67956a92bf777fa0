//! Whether a pool is fit for traffic, and how that is decided.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};

// Frames name a variant by its position, so new ones need a new version of the report.

/// The state of one node's pool, as a router sees it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// It takes traffic.
    Healthy,
    /// Most of its jobs panic. It takes traffic only if no pool of the route is healthy, since the
    /// fault may then be the calls' own.
    Failing,
    /// It takes jobs, and none ends. It takes traffic only if no other pool of the route does, since
    /// its jobs may only be long.
    Wedged,
    /// Its health check failed, for this reason.
    CheckFailed(String),
    /// Its node is shutting down.
    Leaving,
    /// Its node does not answer this one.
    Unreachable,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Healthy => f.write_str("is healthy"),
            Self::Failing => f.write_str("keeps panicking"),
            Self::Wedged => f.write_str("is wedged"),
            Self::CheckFailed(cause) => write!(f, "fails its health check: {cause:?}"),
            Self::Leaving => f.write_str("is leaving"),
            Self::Unreachable => f.write_str("cannot be reached"),
        }
    }
}

pub(super) type Check = Arc<dyn Fn() -> LocalBoxFuture<'static, Result<(), String>> + Send + Sync>;

/// How a node judges the health of one of its pools.
#[derive(Clone)]
#[must_use]
pub struct HealthSpec {
    pub(super) wedged_after: Duration,
    pub(super) check: Option<Check>,
}

impl HealthSpec {
    /// What every pool has unless it is given another: wedged after a second, and no check.
    pub fn new() -> Self {
        Self { wedged_after: Duration::from_secs(1), check: None }
    }

    /// How long jobs may pile up while none ends. A pool gets three times its mean job if that is
    /// longer.
    pub fn wedged_after(mut self, limit: Duration) -> Self {
        self.wedged_after = limit;
        self
    }

    /// Runs `check` on a scheduler twice a second. The pool gets no traffic while it gives an
    /// error, panics, or takes more than a second.
    pub fn check<E: fmt::Display>(
        mut self,
        check: impl AsyncFn() -> Result<(), E> + Send + Sync + 'static,
    ) -> Self {
        let check = Arc::new(check);
        self.check = Some(Arc::new(move || {
            let check = check.clone();
            Box::pin(async move { check().await.map_err(|error| error.to_string()) })
        }));
        self
    }
}

impl Default for HealthSpec {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for HealthSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HealthSpec")
            .field("wedged_after", &self.wedged_after)
            .field("has_check", &self.check.is_some())
            .finish()
    }
}
