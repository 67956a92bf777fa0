//! What the nodes host: accounts that pay each other, and two workflows.

use std::time::{Duration, SystemTime};

use actix::Message;
use greenroom::{
    Builder,
    entity::{Command, Durable, Effects, State},
    workflow::{Context, Signal, Workflow, WorkflowError},
};
use serde::{Deserialize, Serialize};

/// Takes signals for ever.
pub const LISTENER: Workflow<(), ()> = Workflow::new("listener");
pub const NUDGE: Signal<()> = Signal::new("nudge");

/// Ends at once, and fails if its input says so.
pub const BRIEF: Workflow<bool, ()> = Workflow::new("brief");

/// A listener rests this long after each signal, so it can be flooded.
const REST: Duration = Duration::from_millis(10);

/// Every payment to this account panics.
pub const POISONED: &str = "poisoned";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Account {
    pub paid: u64,
    pub received: u64,
    writes: u64,
    /// For each timed payment, the microseconds from when it was due until it was handled here.
    pub delays: Vec<u64>,
}

impl State for Account {}

#[derive(Message, Serialize, Deserialize)]
#[rtype(Account)]
pub enum AccountCommand {
    /// `due` is given if the payment is timed. All nodes share the machine's clock.
    Pay {
        to: String,
        due: Option<SystemTime>,
    },
    Receive {
        due: Option<SystemTime>,
    },
    Write,
    Get,
}

impl Command<AccountCommand> for Account {
    fn handle(&mut self, command: AccountCommand, effects: &mut Effects<Durable<Self>>) -> Self {
        match command {
            AccountCommand::Pay { to, due } => {
                self.paid += 1;
                effects.send::<Durable<Self>, _>(&to, AccountCommand::Receive { due });
            }
            // It unwinds past the hook with which the rig ends a process that panics.
            AccountCommand::Receive { .. } if effects.key() == POISONED => {
                std::panic::resume_unwind(Box::new("the account is poisoned"))
            }
            AccountCommand::Receive { due } => {
                self.received += 1;
                self.delays
                    .extend(due.map(|it| it.elapsed().unwrap_or_default().as_micros() as u64));
            }
            AccountCommand::Write => self.writes += 1,
            AccountCommand::Get => {}
        }
        self.clone()
    }
}

async fn listen(ctx: Context, (): ()) -> Result<(), WorkflowError> {
    while !ctx.should_continue_as_new() {
        ctx.signal(NUDGE).await?;
        ctx.sleep(REST).await?;
    }
    ctx.continue_as_new(LISTENER, &()).await
}

pub fn describe(node: Builder) -> Builder {
    let brief = async |_, fails| if fails { Err(WorkflowError::new("as asked")) } else { Ok(()) };
    node.entity(Durable::<Account>::named("account").command::<AccountCommand>("command"))
        .workflow(LISTENER.runs(listen).accepts(NUDGE))
        .workflow(BRIEF.runs(brief))
}
