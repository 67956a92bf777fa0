//! What a command says when something that it was given has no effect.

use crate::harness::Cluster;

#[test]
fn call_warns_of_a_key_that_its_target_ignores() {
    let cluster = Cluster::start(1, &[]);
    for (call, is_ignored) in [
        (["room/lobby", "play", "{}"], true),
        (["jobs", "run", "{}"], true),
        (["counter/k", "add", r#"{"n": 1}"#], false),
    ] {
        let arguments = [&["call", "--key", "once"][..], &call].concat();
        let output = cluster.nodes[0].command(&arguments).output().unwrap();
        let notes = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{call:?}: {notes}");
        assert_eq!(notes.contains("--key had no effect"), is_ignored, "{call:?}: {notes}");
    }
}
