//! What a check finds.

use serde::{Deserialize, Serialize};

/// What was checked, or what is wrong.
pub(crate) type CheckResult = Result<String, String>;

/// One checker's verdict.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Check {
    /// Such as `linearizable`.
    pub name: String,
    /// Whether it found nothing wrong.
    pub passed: bool,
    /// What it covered, or what it found.
    pub detail: String,
}

impl Check {
    pub(crate) fn new(name: &str, verdict: CheckResult) -> Self {
        let passed = verdict.is_ok();
        Self { name: name.into(), passed, detail: verdict.unwrap_or_else(|problem| problem) }
    }
}

/// Counts the answers that a workload judges as it goes. Only the first wrong one is kept.
#[derive(Default)]
pub(crate) struct Findings {
    right: usize,
    wrong: usize,
    first_wrong: Option<String>,
}

impl Findings {
    pub(crate) fn note(&mut self, finding: Result<(), String>) {
        match finding {
            Ok(()) => self.right += 1,
            Err(problem) => {
                self.wrong += 1;
                self.first_wrong.get_or_insert(problem);
            }
        }
    }

    /// `what` is said of the right answers. Having judged none is a failure too.
    pub(crate) fn verdict(&self, what: &str) -> CheckResult {
        match (&self.first_wrong, self.right) {
            (Some(first), _) => Err(format!("{first} ({} in all)", self.wrong)),
            (None, 0) => Err(format!("no {what}")),
            (None, right) => Ok(format!("{right} {what}")),
        }
    }
}
