//! Figures, their goals, and the table or JSON that shows them.

use std::process::ExitCode;

use serde::Serialize;
use serde_json::{Value, json};

use super::{Options, number};

pub struct Figure {
    what: String,
    value: f64,
    unit: &'static str,
    goal: Option<Goal>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Goal {
    AtMost(f64),
    AtLeast(f64),
    /// A matter of correctness, so a brief run is held to it too.
    Zero,
}

impl Figure {
    pub fn new(what: impl Into<String>, value: f64, unit: &'static str) -> Self {
        Self { what: what.into(), value, unit, goal: None }
    }

    /// A count of things that must not happen.
    pub fn faults(what: impl Into<String>, count: f64, unit: &'static str) -> Self {
        Self { goal: Some(Goal::Zero), ..Self::new(what, count, unit) }
    }

    pub fn at_most(self, goal: f64) -> Self {
        Self { goal: Some(Goal::AtMost(goal)), ..self }
    }

    pub fn at_least(self, goal: f64) -> Self {
        Self { goal: Some(Goal::AtLeast(goal)), ..self }
    }
}

impl Goal {
    /// Whether `value` meets it, and how it reads.
    fn judge(self, value: f64) -> (bool, String) {
        match self {
            Self::AtMost(goal) => (value <= goal, format!("at most {}", number(goal))),
            Self::AtLeast(goal) => (value >= goal, format!("at least {}", number(goal))),
            Self::Zero => (value == 0.0, "none".into()),
        }
    }
}

pub struct Report<'a> {
    options: &'a Options,
    entries: Vec<Value>,
    has_missed: bool,
}

impl<'a> Report<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, entries: Vec::new(), has_missed: false }
    }

    /// A table is printed as it grows.
    pub fn add(&mut self, scene: &str, figures: Vec<Figure>) {
        for Figure { what, value, unit, goal } in figures {
            let goal = goal.filter(|goal| !self.options.brief || matches!(goal, Goal::Zero));
            let verdict = goal.map(|goal| goal.judge(value));
            let meets = verdict.as_ref().map(|(meets, _)| *meets);
            self.has_missed |= meets == Some(false);
            if self.options.json {
                self.entries.push(json!({
                    "scene": scene, "what": what, "value": value, "unit": unit,
                    "goal": goal, "meets": meets,
                }));
                continue;
            }
            let verdict = match verdict {
                Some((true, goal)) => format!("meets: {goal}"),
                Some((false, goal)) => format!("MISSES: {goal}"),
                None => String::new(),
            };
            let line = format!("{scene:12}{what:60}{:>10} {unit:13}{verdict}", number(value));
            println!("{}", line.trim_end());
        }
    }

    pub fn end(self) -> ExitCode {
        if self.options.json {
            println!("{:#}", Value::Array(self.entries));
        }
        ExitCode::from(u8::from(self.has_missed))
    }
}
