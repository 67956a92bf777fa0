//! `workflow`: starts, signals, inspects and stops workflows.

mod show;

use std::time::{Duration, Instant, SystemTime};

use axum::http::Method;
use bytes::Bytes;
use serde_json::{Value, json, value::RawValue};

use self::show::{Fields, items, text};
use super::{
    Failure,
    client::{Client, Options, escaped},
    input, output,
};
use crate::{codec::units::duration, http::request::PAGE_MAX};

/// The longest that one request waits for a workflow's end.
const POLL_MAX: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct WorkflowId {
    /// The workflow's type, such as `order`
    #[arg(value_name = "TYPE")]
    kind: String,
    /// Its id
    id: String,
}

#[derive(clap::Args)]
struct IdempotencyKey {
    /// Repeated under this idempotency key, the request is applied once
    #[arg(long)]
    key: Option<String>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Start a workflow
    Start {
        #[command(flatten)]
        workflow: WorkflowId,
        /// The input as JSON, or - to read it from standard input
        #[arg(default_value = "{}", allow_negative_numbers = true)]
        input: String,
        /// Wait for its end, and print its result
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        idempotency: IdempotencyKey,
    },
    /// Send a signal
    Signal {
        #[command(flatten)]
        workflow: WorkflowId,
        /// The signal's name
        name: String,
        /// Its value as JSON, or - to read it from standard input
        #[arg(default_value = "null", allow_negative_numbers = true)]
        value: String,
        /// If there is no such workflow, start it with this input
        #[arg(long, value_name = "JSON")]
        or_start: Option<String>,
        #[command(flatten)]
        idempotency: IdempotencyKey,
    },
    /// Ask a workflow's code, and print the answer as JSON
    Query {
        #[command(flatten)]
        workflow: WorkflowId,
        /// The query's name
        name: String,
        /// Its argument as JSON, or - to read it from standard input
        #[arg(default_value = "null", allow_negative_numbers = true)]
        argument: String,
    },
    /// Wait for a workflow's end and print its result; exit 1 unless it completes
    Wait {
        #[command(flatten)]
        workflow: WorkflowId,
        /// Give up after this long
        #[arg(long, value_parser = duration::parse)]
        within: Option<Duration>,
    },
    /// Show where a workflow stands
    Show(WorkflowId),
    /// Show its events; with --json, as an export that a test can replay
    History(WorkflowId),
    /// Ask it to cancel, which undoes its sagas
    Cancel(WorkflowId),
    /// End it at once, without running its code or its compensations
    Terminate {
        #[command(flatten)]
        workflow: WorkflowId,
        /// Kept as its error
        #[arg(long, default_value = "")]
        reason: String,
    },
    /// Run its failed compensations again, and its code if it is blocked
    Retry(WorkflowId),
    /// Give up its failed compensations
    Dismiss(WorkflowId),
    /// List workflows
    List(ListFilters),
}

#[derive(clap::Args)]
struct ListFilters {
    /// Only this type
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<String>,
    /// Only those that stand so
    #[arg(long, value_parser = ["running", "blocked", "completed", "failed", "cancelled"])]
    status: Option<String>,
    /// Only those whose id begins so
    #[arg(long)]
    prefix: Option<String>,
    /// Only those that started within this time before now
    #[arg(long, value_parser = duration::parse)]
    since: Option<Duration>,
    /// Only those with a compensation that has failed
    #[arg(long)]
    failed_compensations: bool,
    /// The most to list
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
}

impl WorkflowId {
    fn path(&self, rest: &str) -> Result<String, Failure> {
        if self.kind.is_empty() || self.id.is_empty() || rest.ends_with('/') {
            return Err(Failure::Usage("a type, an id or a name is empty".into()));
        }
        Ok(format!("/v1/workflows/{}/{}{rest}", escaped(&self.kind), escaped(&self.id)))
    }
}

pub(super) async fn run(Arguments { command, options }: Arguments) -> Result<(), Failure> {
    let client = &Client::new(&options)?;
    match command {
        Command::Start { workflow, input, wait, idempotency } => {
            client.post(&workflow.path("")?, idempotency.key, input::text(input)?).await?;
            if wait { wait_for_end(client, &options, &workflow, None).await } else { Ok(()) }
        }
        Command::Signal { workflow, name, value, or_start, idempotency } => {
            let value = input::text(value)?;
            let name = escaped(&name);
            let (route, body) = match or_start {
                None => ("signals", value),
                Some(input) => ("signal-with-start", signal_and_input(&value, &input)?),
            };
            let path = workflow.path(&format!("/{route}/{name}"))?;
            client.post(&path, idempotency.key, body).await.map(drop)
        }
        Command::Query { workflow, name, argument } => {
            let path = workflow.path(&format!("/queries/{}", escaped(&name)))?;
            let answer = client.post(&path, None, input::text(argument)?).await?;
            output::json(&client.decode::<Box<RawValue>>(&answer)?)
        }
        Command::Wait { workflow, within } => {
            wait_for_end(client, &options, &workflow, within).await
        }
        Command::Show(workflow) => {
            let fields: Fields = client.get(&workflow.path("")?).await?;
            output::report(options.json, &fields, &show::description(&fields))
        }
        Command::History(workflow) => {
            let events: Vec<Fields> = client.get(&workflow.path("/history")?).await?;
            output::report(options.json, &events, &show::history(&events))
        }
        Command::Cancel(workflow) => {
            client.post(&workflow.path("/cancel")?, None, Bytes::new()).await.map(drop)
        }
        Command::Terminate { workflow, reason } => {
            let body = json!({ "reason": reason }).to_string().into();
            client.post(&workflow.path("/terminate")?, None, body).await.map(drop)
        }
        Command::Retry(workflow) => {
            let answer = client.ask(Method::POST, &workflow.path("/retry")?).await?;
            print_compensations(&options, &client.decode(&answer)?, "retried")
        }
        Command::Dismiss(workflow) => {
            let answer = client.ask(Method::DELETE, &workflow.path("/compensations")?).await?;
            print_compensations(&options, &client.decode(&answer)?, "given up")
        }
        Command::List(filters) => list(client, &options, filters).await,
    }
}

fn print_compensations(options: &Options, answer: &Value, fate: &str) -> Result<(), Failure> {
    let count = &answer["compensations"];
    output::report(options.json, answer, &format!("failed compensations {fate}: {count}"))
}

async fn wait_for_end(
    client: &Client,
    options: &Options,
    workflow: &WorkflowId,
    within: Option<Duration>,
) -> Result<(), Failure> {
    let poll = poll(options.timeout);
    let start = Instant::now();
    loop {
        let left = within.map_or(Duration::MAX, |limit| limit.saturating_sub(start.elapsed()));
        let path = workflow.path(&format!("?wait={}ms", left.min(poll).as_millis()))?;
        let fields: Fields = client.get(&path).await?;
        let state = show::parsed(&fields);
        let failure = match (text(&state["status"]).as_str(), text(&state["error"])) {
            ("running", _) if left > poll => continue,
            ("completed", _) if options.json => return output::json(&fields),
            ("completed", _) => return output::json(&fields.get("result")),
            ("running", _) => "the workflow is still running".into(),
            ("failed", error) => format!("the workflow has failed: {error}"),
            (status, error) => format!("the workflow is {status}: {error}"),
        };
        if options.json {
            // A closed pipe must not turn the failure into a success.
            let _ = output::json(&fields);
        }
        return Err(Failure::Failed(failure));
    }
}

async fn list(client: &Client, options: &Options, filters: ListFilters) -> Result<(), Failure> {
    let ListFilters { kind, status, prefix, since, failed_compensations, limit } = filters;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let from = since.map(|span| now.saturating_sub(span).as_millis().to_string());
    let failed = failed_compensations.then(|| "true".into());
    let filters = [
        ("type", kind),
        ("status", status),
        ("prefix", prefix),
        ("started_from_ms", from),
        ("failed_compensations", failed),
    ];
    let filter =
        |(name, value): (&str, Option<String>)| Some(format!("&{name}={}", escaped(&value?)));
    let filters: String = filters.into_iter().filter_map(filter).collect();
    let mut all = Vec::new();
    let mut after = Some(String::new());
    while let Some(place) = after.take_if(|_| all.len() < limit as usize) {
        let size = (limit as usize - all.len()).min(PAGE_MAX);
        let page: Value =
            client.get(&format!("/v1/workflows?limit={size}{filters}{place}")).await?;
        all.extend(items(&page["workflows"]).cloned());
        after = filter(("after", page["next"].as_str().map(String::from)));
    }
    if after.is_some() {
        output::note("there may be more; raise --limit to see them");
    }
    output::report(options.json, &all, &show::list(&all))
}

/// How long one request may wait, so that its answer comes well within `--timeout`.
fn poll(timeout: Duration) -> Duration {
    POLL_MAX.min(timeout / 2)
}

/// Both as they were written: parsing would round large numbers.
fn signal_and_input(signal: &[u8], input: &str) -> Result<Bytes, Failure> {
    let checked = |json: &[u8]| {
        serde_json::from_slice::<Box<RawValue>>(json)
            .map_err(|error| Failure::Usage(format!("that is no JSON: {error}")))
    };
    let signal = checked(signal)?;
    let input = checked(input.as_bytes())?;
    Ok(format!(r#"{{"signal":{signal},"input":{input}}}"#).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_waits_ends_before_a_short_timeout() {
        let polls = [2, 30].map(Duration::from_secs).map(poll);
        assert_eq!(polls, [Duration::from_secs(1), POLL_MAX]);
    }
}
