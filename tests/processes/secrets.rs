//! The cluster's secret keeps others out, and stays out of what a node prints.

use std::fs;

use crate::harness::{Cluster, Node, Process};

const SECRET: &str = "GREENROOM_CLUSTER_SECRET";
const RIGHT: &str = "sesame-of-this-cluster";
const WRONG: &str = "sesame-of-another-one";

fn assert_discreet(process: &Process) {
    let printed = process.stdout() + &process.stderr();
    assert!(!printed.contains("sesame"), "{printed}");
}

fn assert_kept_out(cluster: &mut Cluster, variables: &[(&str, &str)], cause: &str) {
    let stranger = cluster.newcomer("stranger");
    let mut process = Process::start(stranger.command(&["node"]).envs(variables.iter().copied()));
    process.says(cause);
    assert_discreet(&process);
    let member = &mut cluster.nodes[0];
    member.process().says(cause);
    assert_discreet(member.process());
    assert_eq!(member.status().node_count, 1);
}

#[test]
fn a_node_with_a_wrong_secret_or_none_stays_out_and_both_sides_say_why() {
    let mut cluster = Cluster::start(1, &[(SECRET, RIGHT)]);
    cluster.nodes[0].write_keys(0..20);
    assert_kept_out(&mut cluster, &[(SECRET, WRONG)], "wrong cluster secret");
    assert_kept_out(&mut cluster, &[], "requires a cluster secret, and the dialer uses none");

    let mut friend = cluster.newcomer("b");
    fs::write(friend.folder.path().join("clé"), format!("\u{feff}{RIGHT}\r\n")).unwrap();
    friend.start(&[("GREENROOM_CLUSTER_SECRET_FILE", "clé")]);
    cluster.nodes.push(friend);
    cluster.settle();
    assert_eq!(cluster.nodes[1].missing_keys(0..20), [""; 0]);
    assert!(!cluster.nodes[1].client().ask("GET /v1/cluster", "").text().contains("sesame"));
}

#[test]
fn a_node_with_a_secret_stays_out_of_a_cluster_that_has_none() {
    assert_kept_out(&mut Cluster::start(1, &[]), &[(SECRET, RIGHT)], "the listener has none");
}

#[test]
fn config_check_names_what_is_wrong_with_a_secret_and_never_prints_one() {
    let node = Node::new("a");
    let write = |name, text: &str| fs::write(node.folder.path().join(name), text).unwrap();
    let check = |settings: &str| {
        write("node.toml", &format!("[cluster]\n{settings}\n"));
        let mut process = Process::start(&mut node.command(&["config", "check"]));
        let code = process.exit_code();
        assert_discreet(&process);
        (code, process.stdout() + &process.stderr())
    };
    write("right", RIGHT);
    write("empty", "\n");
    write("lines", &format!("{RIGHT}\n{WRONG}\n"));
    let open = "secret_file = 'right'\naccept_unsecured = true\n[node]\nlisten = '192.0.2.1:7100'";
    let cases = [
        ("secret = 'sesame'".to_owned(), "too short"),
        ("secret = '<hidden>'".into(), "placeholder"),
        (format!("secret = '{RIGHT}'\nsecret_file = 'right'"), "both in place and as a file"),
        ("secret_file = 'empty'".into(), "is empty"),
        (format!("secret_file = '{RIGHT}'"), "cannot read the file"),
        ("accepted_secret_files = ['right', 'lines']".into(), "more than one line"),
        (format!("accepted_secrets = ['{RIGHT}', 'sesame']"), "too short"),
        (format!("accepted_secrets = {:?}", [RIGHT; 5]), "at most 4"),
        (format!("accepted_secrets = '{RIGHT}'"), "cannot be used"),
        (format!("accepted_secrets = [\n  '{RIGHT}'\n  '{WRONG}==',\n]"), "not TOML"),
        (format!("secret = {RIGHT}"), "not TOML"),
        (open.into(), "lets anyone join"),
    ];
    for (settings, cause) in cases {
        let (code, printed) = check(&settings);
        assert!(code == Some(2) && printed.contains(cause), "{settings}: {printed}");
    }
    let (code, printed) = check(&format!("secret = '{RIGHT}'\naccepted_secrets = ['{WRONG}']"));
    assert_eq!((code, printed.matches("<hidden>").count()), (Some(0), 2), "{printed}");
}
