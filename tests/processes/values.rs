//! The commands show users' values with every digit.

use crate::harness::Cluster;

#[test]
fn the_workflow_command_shows_doubles_and_wide_numbers_exactly() {
    let cluster = Cluster::start(1, &[("GREENROOM_CLUSTER_SHARDS", "2")]);
    let workflow = |words: &str| {
        let words: Vec<_> = ["workflow"].into_iter().chain(words.split(' ')).collect();
        let output = cluster.nodes[0].command(&words).output().unwrap();
        assert!(output.status.success(), "{words:?}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let double = "94.95886283158103";
    let wide = u128::MAX.to_string();
    for (id, value) in [(1, double), (2, &wide)] {
        workflow(&format!(
            r#"signal approval {id} decision {value} --or-start {{"timeout_ms":600000}}"#
        ));
        workflow(&format!("wait approval {id}"));
    }
    assert_eq!(workflow("wait approval 1"), format!("{double}\n"));
    assert!(workflow("show approval 1").contains(&format!("result: {double}\n")));
    assert!(workflow("show approval 1 --json").contains(&format!(r#""result":{double}"#)));

    let table = workflow("history approval 2");
    let export = workflow("history approval 2 --json");
    assert!(table.contains(&wide), "{table}");
    assert!(export.contains(&format!(r#""value":{wide}"#)), "{export}");
}
