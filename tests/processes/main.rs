//! The `greenroom` command as its users meet it: real processes, signals, sockets and folders.
#![cfg(unix)]

mod access;
mod bad_input;
#[cfg(feature = "sim")]
mod chaos;
mod clocks_faults;
mod commands;
mod demo;
mod discovery;
mod disk_faults;
mod durable;
mod failover;
mod harness;
mod http;
mod life_cycle;
mod losses_faults;
mod observability;
mod peers;
mod plan;
mod platforms;
mod process_faults;
mod profiles;
mod releases;
mod saved_files;
mod scaling;
mod seats;
mod secrets;
mod simulator;
mod values_faults;
mod workflows;
