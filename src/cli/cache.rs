//! `cache get`, `set` and `delete`.

use std::{
    ffi::OsString,
    io::{IsTerminal, stdout},
    time::Duration,
};

use axum::http::{
    Method, Response,
    header::{ETAG, IF_MATCH, IF_NONE_MATCH},
};
use bytes::Bytes;
use serde_json::json;

use super::{
    Failure,
    client::{Client, Options, escaped},
    input, output,
};
use crate::codec::units::duration;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print a key's value. Exits 1 if it has none
    Get {
        /// Any text of up to 1,024 bytes
        key: String,
        /// Let the node answer from its near cache, up to cache.near_staleness out of date
        #[arg(long)]
        near: bool,
    },
    /// Store a value
    Set(Set),
    /// Remove a key's value, if it has one
    Delete {
        /// Any text of up to 1,024 bytes
        key: String,
    },
}

#[derive(clap::Args)]
struct Set {
    /// Any text of up to 1,024 bytes
    key: String,
    /// With none, standard input is stored
    #[arg(allow_negative_numbers = true)]
    value: Option<OsString>,
    /// Forget it after this time, such as 30s or 2h
    #[arg(long, value_parser = duration::parse)]
    ttl: Option<Duration>,
    /// Store it only if the key has this version, which --json shows
    #[arg(long, value_name = "VERSION")]
    if_version: Option<String>,
    /// Store it only if the key has no value
    #[arg(long, conflicts_with = "if_version")]
    if_absent: bool,
}

pub(super) async fn run(Arguments { command, options }: Arguments) -> Result<(), Failure> {
    let client = Client::new(&options)?;
    let report = match command {
        Command::Get { key, near } => {
            let path = path(&key) + if near { "?near=true" } else { "" };
            let answer = client.send(Method::GET, &path, None, Bytes::new()).await?;
            let version = version(&client, &answer)?;
            let value = answer.body();
            match str::from_utf8(value) {
                _ if !options.json => return print(value),
                Ok(text) => json!({ "key": key, "version": version, "value": text }),
                Err(_) => json!({ "key": key, "version": version, "bytes": **value }),
            }
        }
        Command::Set(Set { key, value, ttl, if_version, if_absent }) => {
            let value = value.map_or_else(input::bytes, |it| Ok(it.into_encoded_bytes().into()))?;
            let ttl = ttl.map(|ttl| escaped(&duration::format(ttl)));
            let path = path(&key) + &ttl.map(|ttl| format!("?ttl={ttl}")).unwrap_or_default();
            let condition =
                if_version.map(|it| (IF_MATCH, format!("\"{}\"", it.trim_matches('"'))));
            let condition = condition.or(if_absent.then(|| (IF_NONE_MATCH, "*".into())));
            let answer = client.send(Method::PUT, &path, condition, value).await?;
            json!({ "key": key, "version": version(&client, &answer)? })
        }
        Command::Delete { key } => {
            client.ask(Method::DELETE, &path(&key)).await?;
            json!({ "key": key })
        }
    };
    if options.json { output::json(&report) } else { Ok(()) }
}

fn path(key: &str) -> String {
    format!("/v1/cache/{}", escaped(key))
}

fn version<'a>(client: &Client, answer: &'a Response<Bytes>) -> Result<&'a str, Failure> {
    let tag = answer.headers().get(ETAG).and_then(|tag| tag.to_str().ok());
    tag.map(|tag| tag.trim_matches('"')).ok_or_else(|| client.no_node("it sent no ETag"))
}

/// A file or a pipe gets the exact bytes.
fn print(value: &[u8]) -> Result<(), Failure> {
    match stdout().is_terminal() {
        true => output::text(&String::from_utf8_lossy(value.strip_suffix(b"\n").unwrap_or(value))),
        false => output::bytes(value),
    }
}
