//! `call`: asks a pool or a sharded actor, in JSON.

use serde::de::IgnoredAny;

use super::{
    Failure,
    client::{Client, Options, escaped},
    input, output,
};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A pool's name, such as `jobs`, or a sharded actor's TYPE/ID, such as `room/lobby`
    target: String,
    /// The message's name, such as `run`
    message: String,
    /// The message as JSON, or - to read it from standard input
    #[arg(default_value = "{}", allow_negative_numbers = true)]
    body: String,
    /// For a durable entity: repeated under this idempotency key, the command is applied once
    #[arg(long)]
    key: Option<String>,
    #[command(flatten)]
    options: Options,
}

pub(super) async fn run(arguments: Arguments) -> Result<(), Failure> {
    let Arguments { target, message, body, key, options } = arguments;
    // A type's name has no slash, so an id may.
    let (route, mut names) = match target.split_once('/') {
        Some((kind, id)) => ("entities", vec![kind, id]),
        None => ("pools", vec![target.as_str()]),
    };
    names.push(&message);
    if names.contains(&"") {
        return Err(Failure::Usage(
            "a name is empty: write POOL MESSAGE or TYPE/ID MESSAGE".into(),
        ));
    }
    let names: Vec<_> = names.into_iter().map(escaped).collect();
    let path = format!("/v1/{route}/{}", names.join("/"));

    let client = Client::new(&options)?;
    let reply = client.post(&path, key, input::text(body)?).await?;
    // Passed on as it came: parsing would reorder fields and round large numbers.
    client.decode::<IgnoredAny>(&reply)?;
    output::bytes(&[&reply[..], b"\n"].concat())
}
