//! `demo`: plays the tour, and shows it.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Failure, logs, output, signals::Signals};
use crate::demo::{Audience, Step, Tour};

/// The tour tells what matters. The nodes' warnings of the death that it stages would only alarm.
const LOG_FILTER: &str = "greenroom=error";

/// The least time between two lines of progress, if standard error is no terminal.
const PLAIN_LINE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Keep the cluster up after the tour, until SIGTERM or Ctrl-C
    #[arg(long)]
    stay: bool,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(arguments: Arguments) -> Result<(), Failure> {
    logs::install(LOG_FILTER);
    let mut signals = Signals::catch()?;
    let interrupted = CancellationToken::new();
    let interrupt = interrupted.clone();
    tokio::spawn(async move {
        signals.next().await;
        interrupt.cancel();
    });
    let mut tour =
        Tour::new(ProgressDisplay::new(), interrupted.clone()).map_err(Failure::failed)?;
    let played = async {
        let steps = tour.play().await.map_err(Failure::failed)?;
        summarise(&arguments, &steps, &tour)?;
        if arguments.stay {
            if let Some((_, address)) = tour.addresses().next() {
                output::note(&format!("\nOpen http://{address}/ for the dashboard."));
            }
            output::note("The cluster stays up until Ctrl-C.");
            interrupted.cancelled().await;
        }
        Ok(())
    };
    let outcome = played.await;
    let closed = tour.close().await;
    outcome.and(closed.map_err(Failure::failed))
}

fn summarise(
    arguments: &Arguments,
    steps: &[Step],
    tour: &Tour<ProgressDisplay>,
) -> Result<(), Failure> {
    let nodes = tour.addresses().filter(|_| arguments.stay);
    let nodes: Vec<_> =
        nodes.map(|(name, at)| [name.to_string(), format!("http://{at}")]).collect();
    if arguments.json {
        let steps = steps.iter().map(|Step { title, took, observed }| {
            json!({ "step": title, "seconds": took.as_secs_f64(), "observed": observed })
        });
        let nodes = nodes.iter().map(|[name, url]| json!({ "name": name, "url": url }));
        return output::json(
            &json!({ "steps": Vec::from_iter(steps), "nodes": Vec::from_iter(nodes) }),
        );
    }
    let rows = steps.iter().map(|Step { title, took, observed }| {
        [title.to_string(), format!("{:.1} s", took.as_secs_f64()), observed.clone()]
    });
    let mut text = output::table(["STEP", "TOOK", "OBSERVED"], rows);
    if arguments.stay {
        text = format!("{text}\n\n{}", output::table(["NODE", "HTTP"], nodes));
    }
    output::note("");
    output::text(&text)
}

/// A line that is redrawn on a terminal, and plain lines anywhere else.
struct ProgressDisplay {
    spinner: Option<ProgressBar>,
    last_line: String,
    last_line_at: Instant,
}

impl ProgressDisplay {
    fn new() -> Self {
        Self { spinner: None, last_line: String::new(), last_line_at: Instant::now() }
    }

    fn say(&mut self, line: String) {
        self.clear();
        output::note(&line);
        self.last_line = line;
        self.last_line_at = Instant::now();
    }
}

impl Audience for ProgressDisplay {
    fn begin(&mut self, number: usize, of: usize, title: &str) {
        self.say(format!("[{number}/{of}] {title}"));
    }

    fn event(&mut self, text: &str) {
        self.say(format!("      {text}"));
    }

    fn progress(&mut self, text: &str) {
        let spinner = self.spinner.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("    {spinner} {wide_msg}");
            ProgressBar::new_spinner().with_style(style.expect("the template is valid"))
        });
        if !spinner.is_hidden() {
            spinner.set_message(text.to_owned());
            spinner.tick();
        } else if self.last_line_at.elapsed() >= PLAIN_LINE_INTERVAL
            && self.last_line.trim_start() != text
        {
            self.event(text);
        }
    }

    fn clear(&mut self) {
        if let Some(spinner) = self.spinner.take() {
            spinner.finish_and_clear();
        }
    }
}
