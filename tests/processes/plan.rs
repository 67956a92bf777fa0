//! `plan`, on a file and on a running node.

use std::process::{Command, Output};

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::harness::{Node, greenroom};

/// The exit code, and both outputs.
fn run(command: &mut Command) -> (i32, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code().unwrap(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

#[track_caller]
fn assert_says(command: &mut Command, code: i32, parts: &[&str]) {
    let (actual, text) = run(command);
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(actual == code && parts.iter().all(|it| text.contains(it)), "exit {actual}: {text}");
}

/// Five weeks from 1 January 2024, as a German Excel saves them. Fridays at noon are the busiest.
fn export() -> NamedTempFile {
    let rows = (0..35 * 4).map(|step| {
        let day = step / 4;
        let hour = step % 4 * 6;
        let load = if (day % 7, hour) == (4, 12) { "1.200,0" } else { "300,5" };
        format!("{:02}.{:02}.2024 {hour:02}:00;{load};2 GiB\r\n", day % 31 + 1, day / 31 + 1)
    });
    let file = NamedTempFile::new().unwrap();
    let rows = rows.collect::<String>();
    std::fs::write(&file, format!("\u{feff}sep=;\r\nZeit;Anfragen;Speicher\r\n{rows}")).unwrap();
    file
}

#[test]
fn a_spreadsheets_export_gives_a_plan_and_a_backtest() {
    let file = export();
    let plan = |arguments: &str| {
        let mut command = greenroom(&["plan", "--csv"]);
        command.arg(file.path()).args(arguments.split_whitespace());
        command
    };
    assert_says(&mut plan(""), 2, &["\"Anfragen\" (2), \"Speicher\" (3); choose with --load"]);
    let both = "--load Anfragen --memory Speicher --nodes 3 --node-load 500 --node-memory 4GiB";
    let week = "1 week Mon 2024-02-12 00:00 95 % 1200 (";
    let rest = ["nothing is expected to run out within 1 week", "for 1 month: 35 of 44 days"];
    assert_says(&mut plan(both), 0, &[week, ") 2.0 GiB 3", rest[0], rest[1]]);
    let shortage = "On 3 nodes, load runs out first: Fri 2024-02-09 12:00.";
    assert_says(
        &mut plan(&format!("{both} --growth 2")),
        0,
        &["95 % 2400 (", ") 4.0 GiB 5", shortage],
    );

    let json: Value = serde_json::from_str(&run(&mut plan("--load 2 --json")).1).unwrap();
    assert_eq!(json["horizons"][0]["peaks"]["load"]["expected"].as_f64().unwrap().round(), 1200.0);
    assert_says(&mut plan("--load 2 --export"), 0, &["time,load 2024-01-01T00:00:00Z,300.5"]);
    assert_says(&mut plan("--load 2 --backtest"), 0, &["load 1 week 8 peak 0.0 % 0.0 % 95 %"]);
    assert_says(&mut plan("--load 2 --backtest --from 2024-02-01"), 1, &["too little history"]);
    assert_says(&mut plan("--load 2 --growth 0"), 2, &["growth is a factor"]);
    assert_says(&mut plan("--load 2 --decimal point"), 2, &["line 3: \"300,5\" is no number"]);
    assert_says(&mut greenroom(&["plan", "--csv", "missing.csv"]), 2, &["missing.csv: "]);
    assert_says(
        &mut greenroom(&["plan", "--csv", "-"]),
        2,
        &["standard input: the file has no rows"],
    );
}

#[test]
fn a_new_node_says_that_it_has_too_little_history() {
    let mut node = Node::new("a");
    node.start(&[]);
    assert_says(&mut node.command(&["plan"]), 0, &["for 1 week: 0 of 21", "for 1 year: 0 of 379"]);
    assert_says(&mut node.command(&["plan", "--backtest"]), 1, &["too little history"]);
    assert_says(&mut node.command(&["plan", "--growth", "0"]), 2, &["growth is a factor"]);
    assert_eq!(node.client().json("GET /v1/plan?growth=1.5", "")["growth"], 1.5);
    for query in ["growth=NaN", "growth=", "grwth=2"] {
        assert_eq!(node.client().ask(&format!("GET /v1/plan?{query}"), "").status, 400, "{query}");
    }
    assert_eq!(run(&mut node.command(&["plan", "--export"])), (0, "time\n".into()));
}
