//! Makes doctests of the examples in the manual. A page has an item of its own, so that a failure
//! names its file and line.

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("../docs/activities.md")]
mod activities {}

#[doc = include_str!("../docs/actors.md")]
mod actors {}

#[doc = include_str!("../docs/architect.md")]
mod architect {}

#[doc = include_str!("../docs/cache.md")]
mod cache {}

#[doc = include_str!("../docs/capacity.md")]
mod capacity {}

#[doc = include_str!("../docs/commands.md")]
mod commands {}

#[doc = include_str!("../docs/embedding.md")]
mod embedding {}

#[doc = include_str!("../docs/entities.md")]
mod entities {}

#[doc = include_str!("../docs/from-actix.md")]
mod from_actix {}

#[doc = include_str!("../docs/http.md")]
mod http {}

#[doc = include_str!("../docs/jobs.md")]
mod jobs {}

#[doc = include_str!("../docs/observability.md")]
mod observability {}

#[doc = include_str!("../docs/partitioned-supervisors.md")]
mod partitioned_supervisors {}

#[doc = include_str!("../docs/pipelines.md")]
mod pipelines {}

#[doc = include_str!("../docs/pools.md")]
mod pools {}

#[doc = include_str!("../docs/releases.md")]
mod releases {}

#[doc = include_str!("../docs/resources.md")]
mod resources {}

#[doc = include_str!("../docs/routing.md")]
mod routing {}

#[doc = include_str!("../docs/sharding.md")]
mod sharding {}

#[doc = include_str!("../docs/simulation.md")]
mod simulation {}

#[doc = include_str!("../docs/topics.md")]
mod topics {}

#[doc = include_str!("../docs/tracing.md")]
mod tracing {}

#[doc = include_str!("../docs/workflow-operations.md")]
mod workflow_operations {}

#[doc = include_str!("../docs/workflows.md")]
mod workflows {}
