//! `parked`: the messages whose handlers keep failing, and their repair.

use axum::http::Method;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    Failure,
    client::{Client, Options, escaped},
    output::{self, table},
};
use crate::http::{parked::ShownMessage, request::PAGE_MAX};

/// What a table shows of a body.
const BODY_CHARS_MAX: usize = 60;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the parked messages, each with its error
    List {
        /// Show at most so many
        #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
        limit: u32,
    },
    /// Try a message again now, and then those behind it
    Retry {
        /// As the list shows it
        id: String,
    },
    /// Drop one message for good, so that those behind it go on
    Discard {
        /// As the list shows it
        id: String,
    },
}

#[derive(Deserialize)]
struct ListedPage {
    /// As they came: parsing would round large numbers, and drop the fields of a newer node.
    messages: Vec<Box<RawValue>>,
    next: Option<String>,
}

pub(super) async fn run(Arguments { command, options }: Arguments) -> Result<(), Failure> {
    let client = Client::new(&options)?;
    let (method, path) = match command {
        Command::List { limit } => return list(&client, limit as usize, options.json).await,
        Command::Retry { id } => (Method::POST, format!("/v1/parked/{}/retry", escaped(&id))),
        Command::Discard { id } => (Method::DELETE, format!("/v1/parked/{}", escaped(&id))),
    };
    client.ask(method, &path).await.map(drop)
}

async fn list(client: &Client, limit: usize, is_json: bool) -> Result<(), Failure> {
    let mut all = Vec::new();
    let mut after = Some(String::new());
    while let Some(place) = after.as_ref().filter(|_| all.len() < limit) {
        let size = PAGE_MAX.min(limit - all.len());
        let page: ListedPage = client.get(&format!("/v1/parked?limit={size}{place}")).await?;
        all.extend(page.messages);
        after = page.next.map(|next| format!("&after={}", escaped(&next)));
    }
    if after.is_some() {
        output::note("there are more; raise --limit to see them");
    }
    let row = |json: &RawValue| {
        let ShownMessage { id, to, from, message, body, attempts, error, .. } =
            client.decode(json.get().as_bytes())?;
        let body = body.get().chars().take(BODY_CHARS_MAX).collect();
        Ok([id, to, from.unwrap_or("-".into()), message, body, attempts.to_string(), error])
    };
    let rows = all.iter().map(|json| row(json)).collect::<Result<Vec<_>, Failure>>()?;
    let head = ["ID", "TO", "FROM", "MESSAGE", "BODY", "ATTEMPTS", "LAST ERROR"];
    output::report(is_json, &all, &table(head, rows))
}
