//! The thin actor that runs the controllers of its node and of the cluster at their intervals.

use std::{sync::Arc, time::Duration};

use actix::Message;
use tokio::time::Instant;

use super::{
    ArchitectContext, Config, cluster::ClusterController, gate::DecisionGate,
    local::LocalController, node_load::GOSSIP_KEY, sizing::SIZING_INTERVAL,
};
use crate::actor::{Async, AsyncActor, AsyncHandler, Ctx, Spec};

/// Of all rules but sizing. Each turn may change the load that gossip must carry to every node.
const RULES_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Architect {
    context: Arc<ArchitectContext>,
    gate: DecisionGate,
    local: LocalController,
    cluster: ClusterController,
}

#[derive(Message)]
#[rtype("()")]
enum Tick {
    Sizing,
    Rules,
}

impl Architect {
    pub(crate) fn spec(config: Config, context: Arc<ArchitectContext>) -> Spec<Async<Self>> {
        let factory = move || {
            Async::new(Self {
                gate: DecisionGate::new(config.clone(), context.log.clone(), Instant::now()),
                local: LocalController::default(),
                cluster: ClusterController::default(),
                context: context.clone(),
            })
        };
        Spec::new("greenroom.architect", factory).critical()
    }
}

impl AsyncActor for Architect {
    async fn started(&mut self, ctx: &mut Ctx<Self>) {
        ctx.every(SIZING_INTERVAL, || Tick::Sizing);
        ctx.every(RULES_INTERVAL, || Tick::Rules);
    }
}

impl AsyncHandler<Tick> for Architect {
    async fn handle(&mut self, tick: Tick, _: &mut Ctx<Self>) {
        let Self { context, gate, local, cluster } = self;
        gate.now = Instant::now();
        match tick {
            Tick::Sizing => local.step_sizing(&context.layers, gate),
            Tick::Rules => {
                let load = local.step(&context.layers, gate);
                context.layers.membership.publish(GOSSIP_KEY, load.to_gossip());
                cluster.step(context, gate).await;
                gate.expire();
            }
        }
    }
}
