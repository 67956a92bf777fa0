//! A bank whose total never changes, and its own simulator.
//!
//! ```sh
//! cargo run --example bank -- storm --seed 7
//! cargo run --release --example bank -- storm --seeds 0..100
//! cargo test --example bank
//! ```

mod account;
#[cfg(test)]
mod tests;

use std::{error::Error, process::ExitCode};

use greenroom::{
    Node,
    actor::Address,
    entity::Durable,
    sim::{Operation, Simulation},
};

use self::account::{Account, Balance, OPENING_BALANCE, Pay};

const ACCOUNTS: u64 = 10;
const STORM: &str = include_str!("storm.toml");

greenroom::replayable!();

fn main() -> ExitCode {
    simulation().main()
}

fn simulation() -> Simulation {
    Simulation::new(account::describe)
        .scenario("storm", STORM)
        .workload("payments", pay)
        .invariant("total", total_is_unchanged)
}

async fn pay(node: Node, operation: Operation) -> Result<(), Box<dyn Error>> {
    let Operation { key, random, .. } = operation;
    let payment = Pay { to: (random % ACCOUNTS).to_string(), amount: random / ACCOUNTS % 50 };
    account(&node, key as u64 % ACCOUNTS).ask(payment).await?;
    Ok(())
}

/// Money on its way is in no account, so the simulator tries this until the payments have landed.
async fn total_is_unchanged(node: Node) -> Result<(), Box<dyn Error>> {
    let (mut total, expected) = (0, ACCOUNTS * OPENING_BALANCE);
    for number in 0..ACCOUNTS {
        total += account(&node, number).ask(Balance).await?;
    }
    if total == expected { Ok(()) } else { Err(format!("it is {total}, not {expected}").into()) }
}

fn account(node: &Node, number: u64) -> Address<Durable<Account>> {
    node.sharded(&number.to_string())
}
