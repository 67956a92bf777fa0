//! Workflows, for people. The answers stay untyped, so that those of a newer node can be shown.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, value::RawValue};

use crate::{
    cli::output::{self, table},
    codec::units::duration,
    workflow::Warning,
};

/// An object that holds a user's value, as it came: parsing would round large numbers.
pub(super) type Fields = BTreeMap<String, Box<RawValue>>;

/// The user's value becomes a string, of its JSON.
pub(super) fn parsed(fields: &Fields) -> Value {
    let parse = |(name, json): (&String, &RawValue)| match (name.as_str(), json.get()) {
        ("result" | "value", json) if json != "null" => (name.clone(), Value::from(json)),
        (_, json) => (name.clone(), serde_json::from_str(json).unwrap_or_default()),
    };
    fields.iter().map(|(name, json)| parse((name, json))).collect()
}

pub(super) fn list(all: &[Value]) -> String {
    let row = |it: &Value| {
        let [kind, id, status] = ["type", "id", "status"].map(|field| text(&it[field]));
        let failed = text(&it["failed_compensations"]);
        [kind, id, status, time(&it["started_ms"]), time(&it["ended_ms"]), failed]
    };
    table(["TYPE", "ID", "STATUS", "STARTED", "ENDED", "FAILED COMPENSATIONS"], all.iter().map(row))
}

pub(super) fn description(fields: &Fields) -> String {
    let it = &parsed(fields);
    let [kind, id, status] = ["type", "id", "status"].map(|field| text(&it[field]));
    let mut lines = vec![format!("{kind} {id:?}: {status}")];
    let given =
        |field: &str| Some(&it[field]).filter(|it| !it.is_null() && **it != 0 && **it != false);
    for field in ["result", "error", "run", "events", "cancel_requested", "signals_waiting"] {
        if let Some(value) = given(field) {
            lines.push(format!("{}: {}", field.replace('_', " "), text(value)));
        }
    }
    for field in ["started", "ended", "wakes"] {
        if let Some(millis) = given(&format!("{field}_ms")) {
            lines.push(format!("{field}: {}", time(millis)));
        }
    }
    for warning in items(&it["warnings"]) {
        let known = serde_json::from_value::<Warning>(warning.clone());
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
    if items(&it["calls"]).next().is_some() {
        let row = |it: &Value| {
            let [step, entity, key, command, error] =
                ["step", "entity", "key", "command", "error"].map(|field| text(&it[field]));
            let state = if it["withdrawing"] == true { "withdrawing" } else { "waiting" };
            [step, format!("{entity}/{key}"), command, state.into(), error]
        };
        let head = ["STEP", "CALL TO", "COMMAND", "STATE", "LAST ERROR"];
        lines.extend([String::new(), table(head, items(&it["calls"]).map(row))]);
    }
    lines.join("\n")
}

pub(super) fn history(events: &[Fields]) -> String {
    let row = |it: Value| {
        let span = it["duration_ms"].as_u64().map(Duration::from_millis).map(duration::format);
        let detail = it["error"]["message"].as_str().map(String::from).or(span);
        let detail = detail.or(it["value"].as_str().map(String::from)).unwrap_or_default();
        let [step, event, name] = ["step", "event", "name"].map(|field| text(&it[field]));
        [time(&it["time_ms"]), step, event, name, detail.chars().take(80).collect()]
    };
    table(["TIME", "STEP", "EVENT", "NAME", "DETAIL"], events.iter().map(parsed).map(row))
}

pub(super) fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

pub(super) fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn time(millis: &Value) -> String {
    millis.as_u64().map_or("-".into(), output::time)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pending_call_is_shown_with_its_last_error() {
        let json = r#"{"type": "order", "id": "7", "status": "running", "calls": [{"step": 2,
            "entity": "account", "key": "shop", "command": "deposit", "withdrawing": true,
            "error": "jammed"}]}"#;
        let shown = description(&serde_json::from_str(json).unwrap());
        let row: Vec<_> = shown.lines().last().unwrap().split_whitespace().collect();
        assert_eq!(row, ["2", "account/shop", "deposit", "withdrawing", "jammed"]);
    }
}
