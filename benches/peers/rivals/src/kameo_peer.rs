//! kameo, with an unbounded mailbox.

use kameo::{
    Actor,
    actor::{ActorRef, Spawn},
    error::Infallible,
    mailbox,
    message::{Context, Message},
};

use crate::local::Counter;

#[derive(Clone)]
pub struct Kameo(ActorRef<Sum>);

struct Sum(u64);

impl Actor for Sum {
    type Args = ();
    type Error = Infallible;

    async fn on_start((): (), _: ActorRef<Self>) -> Result<Self, Infallible> {
        Ok(Self(0))
    }
}

struct Add(u64);

impl Message<Add> for Sum {
    type Reply = u64;

    async fn handle(&mut self, Add(number): Add, _: &mut Context<Self, u64>) -> u64 {
        self.0 += number;
        self.0
    }
}

impl Counter for Kameo {
    async fn spawn() -> Self {
        Self(Sum::spawn_with_mailbox((), mailbox::unbounded()))
    }

    fn tell(&self, number: u64) {
        self.0.tell(Add(number)).try_send().unwrap();
    }

    /// `send` saves the box that awaiting the request itself would make.
    async fn ask(&self, number: u64) -> u64 {
        self.0.ask(Add(number)).send().await.unwrap()
    }
}
