//! The `greenroom` command as its users meet it: real processes, signals, sockets and folders.
#![cfg(unix)]

mod bad_input;
#[cfg(feature = "sim")]
mod chaos;
mod commands;
mod demo;
mod durable;
mod failover;
mod harness;
mod http;
mod life_cycle;
mod peers;
mod plan;
mod profiles;
mod scaling;
mod simulator;
mod workflows;
