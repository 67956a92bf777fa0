//! ractor_cluster: one process hosts an actor, and another calls it, without TLS.

use std::net::Ipv4Addr;

use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort, pg};
use ractor_cluster::{NodeServer, NodeServerMessage, RactorClusterMessage, client_connect};
use tokio::{sync::mpsc, time::sleep};

use crate::{
    POLL,
    load::{after, closed, open},
    work::{WorkOrder, answer},
};

const GROUP: &str = "echoes";

struct Echo;

#[derive(RactorClusterMessage)]
enum Call {
    /// The reply is the next number.
    #[rpc]
    Echo(u64, RpcReplyPort<u64>),
}

impl Actor for Echo {
    type Msg = Call;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, own: ActorRef<Call>, (): ()) -> Result<(), ActorProcessingErr> {
        pg::join(GROUP.into(), vec![own.get_cell()]);
        Ok(())
    }

    async fn handle(
        &self,
        _: ActorRef<Call>,
        Call::Echo(number, reply): Call,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        Ok(reply.send(number + 1)?)
    }
}

async fn node(name: &str, port: u16) -> ActorRef<NodeServerMessage> {
    let cookie = std::env::var("COOKIE").unwrap();
    let server = NodeServer::new(port, cookie, name.into(), "localhost".into(), None, None);
    Actor::spawn(None, server.with_listen_addr(Ipv4Addr::LOCALHOST.into()), ()).await.unwrap().0
}

pub async fn host(port: u16) {
    let (_echo, ended) = Actor::spawn(None, Echo, ()).await.unwrap();
    let _node = node("host", port).await;
    ended.await.unwrap();
}

pub async fn call(port: u16, mut orders: mpsc::Receiver<WorkOrder>) {
    let node = node("caller", 0).await;
    while client_connect(&node, (Ipv4Addr::LOCALHOST, port)).await.is_err() {
        sleep(POLL).await;
    }
    let actor: ActorRef<Call> = loop {
        match pg::get_members(&GROUP.to_owned()).pop() {
            Some(member) => break member.into(),
            None => sleep(POLL).await,
        }
    };
    let echo = async |call| {
        let reply = actor.call(|reply| Call::Echo(call, reply), None).await;
        assert_eq!(reply.unwrap().unwrap(), call + 1);
    };
    while let Some(order) = orders.recv().await {
        answer(&match order.parts() {
            ("settle", _) => Vec::new(),
            ("closed echo", &[_, callers, millis]) => closed(callers, millis, &echo).await,
            ("open echo", &[_, rate, millis]) => open(rate, after(millis), &echo).await,
            _ => order.refuse(),
        });
    }
}
