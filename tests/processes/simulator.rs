//! `greenroom-sim`, as its users meet it.
#![cfg(feature = "sim")]

use std::process::Command;

use serde_json::Value;

/// The exit code, standard output and standard error.
fn simulate(arguments: &[&str]) -> (i32, String, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_greenroom-sim")).args(arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn file(text: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

#[test]
fn a_fixed_set_of_random_seeds_passes() {
    let (code, out, _) = simulate(&["random", "--seeds", "0..3"]);
    assert!(code == 0 && out.contains("3 of 3 seeds passed"), "{out}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_seed_replays_exactly_whether_its_scenario_is_named_or_read() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/simulations/random.toml");
    let [first, again, other] =
        [("random", "7"), (path, "7"), ("random", "8")].map(|(it, seed)| {
            serde_json::from_str::<Value>(&simulate(&[it, "--seed", seed, "--json"]).1).unwrap()
        });
    assert_eq!(first["passed"], true);
    assert!(first == again && first["trace_hash"] != other["trace_hash"]);
}

#[test]
fn a_failed_seed_comes_with_the_command_that_replays_it() {
    let scenario = file(
        "duration = '3s'\nsettings.cluster.shards = 3\nexpect.answer_within = '500ms'
        workload = [{ kind = 'counter', rate = 40 }]\nfault = [{ at = '1s', kind = 'crash', nodes = ['a', 'b'] }]",
    );
    let path = scenario.path().to_str().unwrap();
    let (code, out, _) = simulate(&[path, "--seeds", "3..=3"]);
    assert!(code == 1 && out.contains(&format!("greenroom-sim {path} --seed 3")), "{out}");
    let (code, out, _) = simulate(&[path, "--seed", "3"]);
    assert!(code == 1 && out.contains("FAILED  answer_within"), "{out}");
}

#[test]
fn mistakes_exit_with_2_and_say_what_to_change() {
    let scenario = file("duration = '3s'\n[cluster]\nnode = 3");
    for (arguments, hint) in [
        (&[scenario.path().to_str().unwrap()][..], ":3: unknown key `node`"),
        (&["failovr"], "did you mean `failover`?"),
        (&["missing.toml"], "missing.toml: cannot read it: No such file"),
        (&["failover", "--seeds", "5..5"], "such as 0..100"),
    ] {
        let (code, out, error) = simulate(arguments);
        assert!(code == 2 && out.is_empty() && error.contains(hint), "{error}");
    }
}
