//! A saga: hold the seat, take the money, print the ticket; or undo what was done.

use greenroom::{
    prelude::*,
    workflow::{Activity, ActivityContext, ActivityError, Context, Workflow, WorkflowError},
};
use serde::{Deserialize, Serialize};

use crate::{
    payment::{self, Charge, Payment, Refund},
    prices,
    seat::{self, Release, Reserve, Seat},
    tickets::{self, PRINTERS, Print, Printer},
};

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub seat: String,
    pub card: String,
}

/// Its result is the ticket.
pub const BOOKING: Workflow<Order, String> = Workflow::new("booking");

const QUOTE: Activity<String, u32> = Activity::new("quote");
const RELEASE: Activity<String, ()> = Activity::new("release");
const CHARGE: Activity<Charge, ()> = Activity::new("charge");
const REFUND: Activity<Charge, ()> = Activity::new("refund");
const PRINT: Activity<String, String> = Activity::new("print");

/// The whole service, but for its routes.
pub fn describe(node: Builder) -> Builder {
    tickets::describe(payment::describe(seat::describe(node)))
        .workflow(BOOKING.runs(book))
        .activity(QUOTE, quote)
        .activity(RELEASE, release)
        .activity(CHARGE, charge)
        .activity(REFUND, refund)
        .activity(PRINT, print)
}

async fn book(ctx: Context, Order { seat, card }: Order) -> Result<String, WorkflowError> {
    let cents = ctx.activity(QUOTE, &seat).await?;
    ctx.saga(async |saga| {
        saga.compensate(RELEASE, &seat)?;
        if !ctx.call::<Durable<Seat>, _>(&seat, Reserve(ctx.id())).await? {
            return Err(WorkflowError::new(format!("seat {seat} is taken")));
        }
        saga.step(CHARGE, REFUND, &Charge { card, cents }).await?;
        ctx.activity(PRINT, &seat).await
    })
    .await
}

async fn quote(ctx: ActivityContext, seat: String) -> Result<u32, ActivityError> {
    // Any error is retried for ever, so one that would come again must be fatal.
    if seat.len() > 3 {
        return Err(ActivityError::fatal("a seat is named like 12A"));
    }
    let cents = prices::price(ctx.cache(), &seat).await?;
    cents.ok_or_else(|| ActivityError::fatal(format!("there is no seat {seat}")))
}

async fn release(ctx: ActivityContext, seat: String) -> Result<(), ActivityError> {
    Ok(ctx.sharded::<Durable<Seat>>(&seat).ask(Release(ctx.workflow_id().into())).await?)
}

async fn charge(ctx: ActivityContext, charge: Charge) -> Result<(), ActivityError> {
    match ctx.sharded::<Durable<Payment>>(ctx.workflow_id()).ask(charge).await? {
        true => Ok(()),
        false => Err(ActivityError::fatal("the card was declined")),
    }
}

async fn refund(ctx: ActivityContext, _: Charge) -> Result<(), ActivityError> {
    Ok(ctx.sharded::<Durable<Payment>>(ctx.workflow_id()).ask(Refund).await?)
}

async fn print(ctx: ActivityContext, seat: String) -> Result<String, ActivityError> {
    let printers = ctx.pools().lookup::<Async<Printer>>(PRINTERS).ok_or("the node is starting")?;
    Ok(printers.ask(Print { booking: ctx.workflow_id().into(), seat }).await?)
}
