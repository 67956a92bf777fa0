//! The node's side of the architect.

mod command;
mod local;

use std::sync::{Arc, atomic::AtomicUsize};

use super::{Builder, Error, Node, NodeRequest, runtime::Parts};
use crate::{
    architect::{
        AnyProvisioner, ApprovalError, Architect, Decision, DecisionLog, NodeHandles, Provisioner,
        ProvisionerKind,
    },
    collections::sort_by_key,
    config::Config,
    env::SharedEnv,
    ids::NodeName,
    storage::Store,
};

/// What the builder was told.
#[derive(Default)]
pub(super) struct Declared {
    provisioner: Option<Arc<dyn AnyProvisioner>>,
}

pub(super) struct Scaling {
    pub(super) decisions: DecisionLog,
    provisioner: Option<Arc<dyn AnyProvisioner>>,
    desired_nodes: Arc<AtomicUsize>,
}

impl Scaling {
    pub(super) fn new(
        declared: Declared,
        config: &Config,
        env: &SharedEnv,
        store: &Arc<dyn Store>,
    ) -> Result<Self, Error> {
        let configured: Option<Arc<dyn AnyProvisioner>> = match config.architect.provisioner {
            // A simulated node must start no real process.
            _ if env.is_simulated() => None,
            ProvisionerKind::None => None,
            ProvisionerKind::Command => Some(Arc::new(command::CommandProvisioner::new(config))),
            ProvisionerKind::Local => Some(Arc::new(local::LocalProvisioner::new(config))),
        };
        Ok(Self {
            decisions: DecisionLog::open(config.node.name.clone(), env.clone(), store.clone())?,
            provisioner: declared.provisioner.or(configured),
            desired_nodes: Arc::default(),
        })
    }
}

pub(super) async fn start(parts: &Arc<Parts>, config: &Config) -> Result<(), Error> {
    let handles = NodeHandles {
        reporter: parts.reporter.clone(),
        actors: parts.actors.clone(),
        pools: parts.pools.clone(),
        pipelines: parts.services.pipelines.pipelines.clone(),
        resources: parts.services.capacity.resources.clone(),
        cache: parts.cache.clone(),
        entities: parts.entities.clone(),
        shards: parts.shards.clone(),
        membership: parts.membership.clone(),
        provisioner: parts.scaling.provisioner.clone(),
        nodes_min: config.cluster.bootstrap_expect,
        log: parts.scaling.decisions.clone(),
        desired_nodes: parts.scaling.desired_nodes.clone(),
    };
    let architect =
        parts.actors.spawn_apart(Architect::spec(config.architect.clone(), handles)).await;
    architect
        .map(drop)
        .map_err(|error| Error::Broken(format!("cannot start the architect: {error}")))
}

impl Builder {
    /// Lets the architect add and remove nodes, in place of `architect.provisioner`.
    pub fn provisioner(mut self, provisioner: impl Provisioner) -> Self {
        self.scaling.provisioner = Some(Arc::new(provisioner));
        self
    }
}

impl Node {
    /// The latest decisions of the architect of every node that answers within a second, oldest
    /// first. A node keeps 512, on its disk.
    pub async fn decisions(&self) -> Vec<Decision> {
        let reports = self.0.parts.ask_all::<Vec<Decision>>(NodeRequest::Decisions).await;
        let mut decisions: Vec<_> = reports.into_values().flatten().collect();
        sort_by_key(&mut decisions, |decision| decision.time_ms);
        decisions
    }

    /// Approves a recommendation of any node. Its architect acts within seconds, with fresh
    /// figures, if the gate passes it again. The decision keeps its number.
    ///
    /// # Errors
    /// If there is no such decision, it does not await approval, or its node does not answer.
    pub async fn approve(&self, node: &NodeName, id: u64) -> Result<Decision, ApprovalError> {
        let parts = &self.0.parts;
        if node != self.name() && !parts.membership.view().members.contains_key(node) {
            return Err(ApprovalError::Unknown { node: node.clone(), id });
        }
        let answer = parts.ask(node, NodeRequest::Approve(id)).await;
        answer.unwrap_or_else(|| Err(ApprovalError::Unreachable(node.clone())))
    }

    /// The number of nodes that the cluster should have, as this node's architect sees it. `None`
    /// until it has seen the cluster.
    #[cfg(any(test, feature = "http"))]
    pub(crate) fn desired_nodes(&self) -> Option<usize> {
        let desired = self.0.parts.scaling.desired_nodes.load(std::sync::atomic::Ordering::Relaxed);
        Some(desired).filter(|&nodes| nodes > 0)
    }
}
