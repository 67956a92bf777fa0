//! What it takes to start a node, and to write an async actor or a durable entity.
//!
//! `use greenroom::prelude::*;` can stand beside actix's own prelude.

#[doc(no_inline)]
pub use actix::Message;

#[doc(no_inline)]
pub use crate::{
    actor::{Address, Async, AsyncActor, AsyncHandler, Ctx, Spec},
    codec::BoxError,
    config::root::Config,
    entity::{Command, Durable, Effects, State},
    node::{Builder, Node},
};
