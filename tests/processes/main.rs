//! The `greenroom` command as its users meet it: real processes, signals, sockets and folders.
#![cfg(unix)]

mod access;
mod bad_input;
#[cfg(feature = "sim")]
mod chaos;
mod commands;
mod demo;
mod discovery;
mod disks;
mod durable;
mod failover;
mod harness;
mod http;
mod ignored_input;
mod life_cycle;
mod memory;
mod observability;
mod peers;
mod plan;
mod platforms;
mod profiles;
mod releases;
mod saved_files;
mod scaling;
mod seats;
mod secrets;
mod simulator;
mod surroundings;
mod values;
mod workflows;
