//! The release after `v1.rs`. Accounts have a new form, orders can send a receipt, and there are
//! coupons. It can be rolled back until a coupon is used or an account is given credit.
//!
//! ```sh
//! cargo run --example shop-v2 -- node
//! cargo run --example shop-v2 -- call coupon/spring redeem
//! ```

use std::process::ExitCode;

use greenroom::{
    BoxError,
    actix::Message,
    cli::App,
    entity::{Command, Durable, Effects, State, Stored},
    workflow::{Activity, Context, Signal, Workflow, WorkflowError},
};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
struct Account {
    funds: u64,
    credit: u64,
}

#[derive(Serialize, Deserialize)]
struct AccountV1 {
    balance: u64,
}

impl State for Account {
    const VERSION: u32 = 2;

    fn upgrade(old: Stored<'_>) -> Result<Self, BoxError> {
        Ok(Self { funds: old.decode::<AccountV1>()?.balance, credit: 0 })
    }

    fn downgrade(&self) -> Option<(u32, impl Serialize)> {
        (self.credit == 0).then_some((1, AccountV1 { balance: self.funds }))
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Deposit(u64);

impl Command<Deposit> for Account {
    fn handle(&mut self, Deposit(amount): Deposit, _: &mut Effects<Durable<Self>>) -> u64 {
        self.funds += amount;
        self.funds
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
struct GrantCredit(u64);

impl Command<GrantCredit> for Account {
    fn handle(&mut self, GrantCredit(credit): GrantCredit, _: &mut Effects<Durable<Self>>) {
        self.credit = credit;
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Coupon {
    redeemed: u64,
}

impl State for Coupon {}

#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Redeem;

impl Command<Redeem> for Coupon {
    fn handle(&mut self, _: Redeem, _: &mut Effects<Durable<Self>>) -> u64 {
        self.redeemed += 1;
        self.redeemed
    }
}

const ORDER: Workflow<u64, String> = Workflow::new("order");
const PACK: Activity<u64, String> = Activity::new("pack");
const RECEIPT: Activity<u64, ()> = Activity::new("receipt");
const PAID: Signal<()> = Signal::new("paid");

async fn order(ctx: Context, price: u64) -> Result<String, WorkflowError> {
    let parcel = ctx.activity(PACK, &price).await?;
    ctx.signal(PAID).await?;
    if ctx.patched("receipt") {
        ctx.activity(RECEIPT, &price).await?;
    }
    ctx.call::<Durable<Account>, _>("shop", Deposit(price)).await?;
    Ok(parcel)
}

fn main() -> ExitCode {
    let accounts = Durable::<Account>::named("account")
        .command::<Deposit>("deposit")
        .command::<GrantCredit>("grant-credit");
    App::new("shop", "2")
        .hosts(|node| {
            node.entity(accounts)
                .entity(Durable::<Coupon>::named("coupon").command::<Redeem>("redeem"))
                // The release after this one turns receipts on, with `patch`.
                .workflow(ORDER.runs(order).accepts(PAID).reads_patch("receipt"))
                .activity(PACK, async |_, price| Ok(format!("goods for {price}")))
                .activity(RECEIPT, async |_, price| {
                    eprintln!("a receipt for {price}");
                    Ok(())
                })
        })
        .run()
}
