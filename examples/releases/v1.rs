//! The first release of a shop: accounts, and orders that credit one when they are paid.
//! `v2.rs` is the next, and `docs/releases.md` takes a cluster from one to the other and back.
//!
//! ```sh
//! cargo run --example shop-v1 -- node
//! cargo run --example shop-v1 -- call account/7 deposit 5
//! ```

use std::process::ExitCode;

use greenroom::{
    actix::Message,
    cli::App,
    entity::{Command, Durable, Effects, State},
    workflow::{Activity, Context, Signal, Workflow, WorkflowError},
};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
struct Account {
    balance: u64,
}

impl State for Account {}

#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Deposit(u64);

impl Command<Deposit> for Account {
    fn handle(&mut self, Deposit(amount): Deposit, _: &mut Effects<Durable<Self>>) -> u64 {
        self.balance += amount;
        self.balance
    }
}

const ORDER: Workflow<u64, String> = Workflow::new("order");
const PACK: Activity<u64, String> = Activity::new("pack");
const PAID: Signal<()> = Signal::new("paid");

async fn order(ctx: Context, price: u64) -> Result<String, WorkflowError> {
    let parcel = ctx.activity(PACK, &price).await?;
    ctx.signal(PAID).await?;
    ctx.call::<Durable<Account>, _>("shop", Deposit(price)).await?;
    Ok(parcel)
}

fn main() -> ExitCode {
    App::new("shop", "1")
        .hosts(|node| {
            node.entity(Durable::<Account>::named("account").command::<Deposit>("deposit"))
                .workflow(ORDER.runs(order).accepts(PAID))
                .activity(PACK, async |_, price| Ok(format!("goods for {price}")))
        })
        .run()
}
