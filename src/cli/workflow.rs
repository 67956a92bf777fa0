//! `workflow`: starts, signals, inspects and stops workflows.

use std::time::{Duration, Instant, SystemTime};

use axum::http::{HeaderName, Method};
use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    Failure,
    client::{Client, Options, escaped},
    input,
    output::{self, table},
};
use crate::codec::units::duration;

/// The longest that one request waits for a workflow's end, which is well within `--timeout`.
const POLL: Duration = Duration::from_secs(5);

/// The largest page of a list.
const PAGE_MAX: usize = 1000;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct Which {
    /// The workflow's type, such as `order`
    #[arg(value_name = "TYPE")]
    kind: String,
    /// Its id
    id: String,
}

#[derive(clap::Args)]
struct Keyed {
    /// Repeated under this idempotency key, the request is applied once
    #[arg(long)]
    key: Option<String>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start a workflow
    Start {
        #[command(flatten)]
        which: Which,
        /// The input as JSON, or - to read it from standard input
        #[arg(default_value = "{}", allow_negative_numbers = true)]
        input: String,
        /// Wait for its end, and print its result
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        keyed: Keyed,
    },
    /// Send a signal
    Signal {
        #[command(flatten)]
        which: Which,
        /// The signal's name
        name: String,
        /// Its value as JSON, or - to read it from standard input
        #[arg(default_value = "null", allow_negative_numbers = true)]
        value: String,
        /// If there is no such workflow, start it with this input
        #[arg(long, value_name = "JSON")]
        or_start: Option<String>,
        #[command(flatten)]
        keyed: Keyed,
    },
    /// Ask a workflow's code, and print the answer as JSON
    Query {
        #[command(flatten)]
        which: Which,
        /// The query's name
        name: String,
        /// Its argument as JSON, or - to read it from standard input
        #[arg(default_value = "null", allow_negative_numbers = true)]
        argument: String,
    },
    /// Wait for a workflow's end and print its result; exit 1 unless it completes
    #[command(alias = "await")]
    Wait {
        #[command(flatten)]
        which: Which,
        /// Give up after this long
        #[arg(long, value_parser = duration::parse)]
        within: Option<Duration>,
    },
    /// Show where a workflow stands
    #[command(alias = "status", alias = "describe")]
    Show(Which),
    /// Show its events; with --json, as an export that a test can replay
    History(Which),
    /// Ask it to cancel, which undoes its sagas
    Cancel(Which),
    /// End it at once, without running its code or its compensations
    Terminate {
        #[command(flatten)]
        which: Which,
        /// Kept as its error
        #[arg(long, default_value = "")]
        reason: String,
    },
    /// Run its failed compensations again, and its code if it is blocked
    Retry(Which),
    /// Give up its failed compensations
    Dismiss(Which),
    /// List workflows
    List(Listing),
}

#[derive(clap::Args)]
struct Listing {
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

struct Operator {
    client: Client,
    wants_json: bool,
}

impl Which {
    fn path(&self, rest: &str) -> Result<String, Failure> {
        if self.kind.is_empty() || self.id.is_empty() || rest.ends_with('/') {
            return Err(Failure::Usage("a type, an id or a name is empty".into()));
        }
        Ok(format!("/v1/workflows/{}/{}{rest}", escaped(&self.kind), escaped(&self.id)))
    }
}

pub(super) async fn run(Arguments { action, options }: Arguments) -> Result<(), Failure> {
    let it = Operator { client: Client::new(&options)?, wants_json: options.json };
    match action {
        Action::Start { which, input, wait, keyed } => {
            it.post(&which.path("")?, keyed.key, body(input)?).await?;
            if wait { it.wait(&which, None).await } else { Ok(()) }
        }
        Action::Signal { which, name, value, or_start, keyed } => {
            let (value, name) = (body(value)?, escaped(&name));
            let (route, body) = match or_start {
                None => ("signals", value),
                Some(input) => {
                    let both =
                        json!({"signal": parsed(&value)?, "input": parsed(input.as_bytes())?});
                    ("signal-with-start", both.to_string().into())
                }
            };
            it.post(&which.path(&format!("/{route}/{name}"))?, keyed.key, body).await.map(drop)
        }
        Action::Query { which, name, argument } => {
            let path = which.path(&format!("/queries/{}", escaped(&name)))?;
            output::json(&it.client.decode::<Value>(&it.post(&path, None, body(argument)?).await?)?)
        }
        Action::Wait { which, within } => it.wait(&which, within).await,
        Action::Show(which) => it.print(&it.client.get(&which.path("")?).await?, description),
        Action::History(which) => {
            it.print(&it.client.get(&which.path("/history")?).await?, history)
        }
        Action::Cancel(which) => {
            it.post(&which.path("/cancel")?, None, Bytes::new()).await.map(drop)
        }
        Action::Terminate { which, reason } => {
            let body = json!({ "reason": reason }).to_string().into();
            it.post(&which.path("/terminate")?, None, body).await.map(drop)
        }
        Action::Retry(which) => it.count(Method::POST, which.path("/retry")?, "retried").await,
        Action::Dismiss(which) => {
            it.count(Method::DELETE, which.path("/compensations")?, "given up").await
        }
        Action::List(listing) => it.list(listing).await,
    }
}

impl Operator {
    async fn post(&self, path: &str, key: Option<String>, body: Bytes) -> Result<Bytes, Failure> {
        let key = key.map(|key| (HeaderName::from_static("idempotency-key"), key));
        Ok(self.client.send(Method::POST, path, key, body).await?.into_body())
    }

    fn print(&self, answer: &Value, for_people: impl Fn(&Value) -> String) -> Result<(), Failure> {
        if self.wants_json { output::json(answer) } else { output::text(&for_people(answer)) }
    }

    async fn count(&self, method: Method, path: String, fate: &str) -> Result<(), Failure> {
        let answer = self.client.send(method, &path, None, Bytes::new()).await?;
        let answer = self.client.decode(answer.body())?;
        self.print(&answer, |it| format!("failed compensations {fate}: {}", it["compensations"]))
    }

    async fn wait(&self, which: &Which, within: Option<Duration>) -> Result<(), Failure> {
        let start = Instant::now();
        loop {
            let left = within.map_or(Duration::MAX, |limit| limit.saturating_sub(start.elapsed()));
            let path = which.path(&format!("?wait={}ms", left.min(POLL).as_millis()))?;
            let state: Value = self.client.get(&path).await?;
            let failure = match (text(&state["status"]).as_str(), text(&state["error"])) {
                ("running", _) if left > POLL => continue,
                ("completed", _) => {
                    return output::json(if self.wants_json { &state } else { &state["result"] });
                }
                ("running", _) => "the workflow is still running".into(),
                ("failed", error) => format!("the workflow has failed: {error}"),
                (status, error) => format!("the workflow is {status}: {error}"),
            };
            self.wants_json.then(|| output::json(&state)).transpose()?;
            return Err(Failure::Failed(failure));
        }
    }

    async fn list(&self, listing: Listing) -> Result<(), Failure> {
        let Listing { kind, status, prefix, since, failed_compensations, limit } = listing;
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
        let (mut all, mut after) = (Vec::new(), Some(String::new()));
        while let Some(place) = after.take_if(|_| all.len() < limit as usize) {
            let size = (limit as usize - all.len()).min(PAGE_MAX);
            let page: Value =
                self.client.get(&format!("/v1/workflows?limit={size}{filters}{place}")).await?;
            all.extend(items(&page["workflows"]).cloned());
            after = filter(("after", page["next"].as_str().map(String::from)));
        }
        after.inspect(|_| output::note("there may be more; raise --limit to see them"));
        self.print(&all.into(), |all| {
            let row = |it: &Value| {
                let [kind, id, status] = ["type", "id", "status"].map(|field| text(&it[field]));
                let failed = text(&it["failed_compensations"]);
                [kind, id, status, time(&it["started_ms"]), time(&it["ended_ms"]), failed]
            };
            table(
                ["TYPE", "ID", "STATUS", "STARTED", "ENDED", "FAILED COMPENSATIONS"],
                items(all).map(row),
            )
        })
    }
}

fn body(argument: String) -> Result<Bytes, Failure> {
    if argument == "-" { input::read() } else { Ok(argument.into()) }
}

fn parsed(json: &[u8]) -> Result<Value, Failure> {
    serde_json::from_slice(json)
        .map_err(|error| Failure::Usage(format!("that is no JSON: {error}")))
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn time(millis: &Value) -> String {
    // The last time that has four digits for its year.
    let Some(millis) = millis.as_u64().filter(|it| *it < 253_402_300_800_000) else {
        return "-".into();
    };
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(millis))
        .to_string()
}

fn description(it: &Value) -> String {
    let [kind, id, status] = ["type", "id", "status"].map(|field| text(&it[field]));
    let mut lines = vec![format!("{kind} {id:?}: {status}")];
    let given =
        |field: &str| Some(&it[field]).filter(|it| !it.is_null() && **it != 0 && **it != false);
    lines.extend(given("result").map(|result| format!("result: {result}")));
    for field in ["error", "run", "events", "cancel_requested", "signals_waiting"] {
        lines.extend(
            given(field).map(|value| format!("{}: {}", field.replace('_', " "), text(value))),
        );
    }
    for field in ["started", "ended", "wakes"] {
        lines.extend(
            given(&format!("{field}_ms")).map(|millis| format!("{field}: {}", time(millis))),
        );
    }
    for warning in items(&it["warnings"]) {
        let known = serde_json::from_value::<crate::workflow::Warning>(warning.clone());
        lines.push(format!(
            "warning: {}",
            known.map_or_else(|_| text(warning), |it| it.to_string())
        ));
    }
    if items(&it["activities"]).next().is_some() {
        let row = |it: &Value| {
            ["step", "name", "queue", "state", "attempt", "error"].map(|field| text(&it[field]))
        };
        let head = ["STEP", "ACTIVITY", "QUEUE", "STATE", "ATTEMPT", "LAST ERROR"];
        lines.extend([String::new(), table(head, items(&it["activities"]).map(row))]);
    }
    lines.join("\n")
}

fn history(events: &Value) -> String {
    let row = |it: &Value| {
        let span = it["duration_ms"].as_u64().map(Duration::from_millis);
        let span = span.map(|span| humantime::format_duration(span).to_string());
        let detail = it["error"]["message"].as_str().map(String::from).or(span);
        let detail = detail.or(it.get("value").map(Value::to_string)).unwrap_or_default();
        let [step, event, name] = ["step", "event", "name"].map(|field| text(&it[field]));
        [time(&it["time_ms"]), step, event, name, detail.chars().take(80).collect()]
    };
    table(["TIME", "STEP", "EVENT", "NAME", "DETAIL"], items(events).map(row))
}
