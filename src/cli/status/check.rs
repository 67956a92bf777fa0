//! `status --check`: whether a cluster is fit for a deployment to go on.

use std::time::Duration;

use crate::{
    cluster::health::{Health, Traffic},
    codec::units::duration,
};

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Checking")]
pub(super) struct StatusCheck {
    /// Exit with 1 unless the cluster is healthy and within the limits
    #[arg(long = "check")]
    pub(super) is_wanted: bool,
    /// Limit the 99th percentile of the requests' latency, such as 250ms
    #[arg(long, requires = "is_wanted", value_name = "TIME", value_parser = duration::parse)]
    max_p99: Option<Duration>,
    /// Limit the share of requests that failed, such as 1%
    #[arg(long, requires = "is_wanted", value_name = "PERCENT", value_parser = percentage)]
    max_errors: Option<f64>,
    /// Look again and again, for up to this long, until the check passes
    #[arg(long, requires = "is_wanted", value_name = "TIME", value_parser = duration::parse)]
    pub(super) wait: Option<Duration>,
}

impl StatusCheck {
    pub(super) fn has_limits(&self) -> bool {
        self.max_p99.is_some() || self.max_errors.is_some()
    }

    /// Why the check fails. Empty if it passes.
    pub(super) fn failures(&self, health: &Health) -> Vec<String> {
        let Traffic { requests, errors, p99_ms, probed, .. } = health.traffic;
        let mut failures = health.reasons.clone();
        let Some(p99) = p99_ms else {
            let unjudged = "the limits cannot be judged: there was neither a request nor a probe";
            failures.extend(self.has_limits().then(|| unjudged.to_owned()));
            return failures;
        };
        let what = format!("{requests} {}", if probed { "probes" } else { "requests" });
        if let Some(limit) = self.max_p99.filter(|limit| p99 > limit.as_secs_f64() * 1000.0) {
            failures.push(format!("the p99 of {what} is {p99:.1}ms, over --max-p99 {limit:?}"));
        }
        let percent = health.traffic.error_percent();
        if let Some(limit) = self.max_errors.filter(|&limit| percent > limit) {
            let failed = format!("{errors} of {what} failed ({percent:.2}%)");
            failures.push(format!("{failed}, over --max-errors {limit}%"));
        }
        failures
    }
}

fn percentage(text: &str) -> Result<f64, String> {
    let text = text.trim();
    match text.strip_suffix('%').map(|number| number.trim().parse::<f64>()) {
        Some(Ok(percent)) if (0.0..=100.0).contains(&percent) => Ok(percent),
        None if text == "0" => Ok(0.0),
        // A bare 0.5 could be a half, or half a percent.
        _ => Err("write 0% to 100% with the percent sign, such as 0.5%".into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn failures(check: &StatusCheck, requests: u64, errors: u64, p99_ms: Option<f64>) -> String {
        let health = json!({
            "verdict": "healthy",
            "reasons": [],
            "shards": {
                "total": 1, "leaderless": 0, "under_replicated": 0, "moving": 0,
                "roster_has_leader": true,
            },
            "traffic": {
                "window_seconds": 60, "probed": false, "requests": requests, "errors": errors,
                "p50_ms": p99_ms, "p99_ms": p99_ms,
            },
        });
        check.failures(&serde_json::from_value(health).unwrap()).join("; ")
    }

    #[test]
    fn a_limit_may_be_reached_but_neither_passed_nor_left_unjudged() {
        let max_p99 = Some(Duration::from_millis(250));
        let check = StatusCheck { max_p99, max_errors: Some(7.0), ..StatusCheck::default() };
        assert_eq!(failures(&check, 100, 7, Some(250.0)), "");
        assert!(failures(&check, 100, 8, Some(250.0)).starts_with("8 of 100 requests failed"));
        assert!(failures(&check, 100, 7, Some(250.1)).ends_with("over --max-p99 250ms"));
        assert!(failures(&check, 0, 0, None).contains("cannot be judged"));
        assert_eq!(failures(&StatusCheck::default(), 0, 0, None), "");
    }

    #[test]
    fn a_share_needs_its_percent_sign() {
        assert_eq!(["1%", " 0.5 % ", "0"].map(percentage), [Ok(1.0), Ok(0.5), Ok(0.0)]);
        for bad in ["1", "0.01", "-1%", "101%", "NaN%", "%", ""] {
            assert!(percentage(bad).is_err(), "{bad}");
        }
    }
}
