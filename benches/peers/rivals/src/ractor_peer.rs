//! ractor, with no supervisor and no timeout on calls.

use ractor::{Actor, ActorProcessingErr, ActorRef, Message, RpcReplyPort};

use crate::local::Counter;

#[derive(Clone)]
pub struct Ractor(ActorRef<Add>);

struct Sum;

struct Add(u64, Option<RpcReplyPort<u64>>);

impl Message for Add {}

impl Actor for Sum {
    type Msg = Add;
    type State = u64;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Add>, (): ()) -> Result<u64, ActorProcessingErr> {
        Ok(0)
    }

    async fn handle(
        &self,
        _: ActorRef<Add>,
        Add(number, reply): Add,
        sum: &mut u64,
    ) -> Result<(), ActorProcessingErr> {
        *sum += number;
        if let Some(reply) = reply {
            reply.send(*sum)?;
        }
        Ok(())
    }
}

impl Counter for Ractor {
    async fn spawn() -> Self {
        Self(Actor::spawn(None, Sum, ()).await.unwrap().0)
    }

    fn tell(&self, number: u64) {
        self.0.cast(Add(number, None)).unwrap();
    }

    async fn ask(&self, number: u64) -> u64 {
        self.0.call(|reply| Add(number, Some(reply)), None).await.unwrap().unwrap()
    }
}
