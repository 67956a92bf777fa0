//! The settings in the platforms' files of cluster-config/ are ones that a node takes.

use std::{collections::BTreeMap, fs};

use greenroom::Config;
use tempfile::TempDir;

use crate::harness::greenroom;

type Variables = BTreeMap<String, String>;

fn read(file: &str) -> String {
    fs::read_to_string(format!("{}/cluster-config/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Every `GREENROOM_NAME` that `separator` and a value follow, outside comments.
fn variables(text: &str, separator: &str) -> Variables {
    let lines: Vec<_> = text.lines().map(str::trim).filter(|it| !it.starts_with('#')).collect();
    let text = lines.join("\n");
    let pairs = text.match_indices("GREENROOM_").filter_map(|(at, _)| {
        let rest = text[at..].trim_start_matches(|c: char| c.is_ascii_uppercase() || c == '_');
        let value = rest.strip_prefix(separator)?.split_whitespace().next()?;
        Some((text[at..text.len() - rest.len()].to_owned(), value.trim_matches('"').to_owned()))
    });
    pairs.collect()
}

fn in_the_image(variables_of_the_platform: Variables) -> Variables {
    let image = variables(&read("docker/Dockerfile"), "=");
    image.into_iter().chain(variables_of_the_platform).collect()
}

/// Checks what holds on every platform. The secrets' files are the test's own.
fn check(mut variables: Variables, file: &str) -> Config {
    let folder = TempDir::new().unwrap();
    for (name, path) in variables.iter_mut().filter(|(name, _)| name.ends_with("_FILE")) {
        *path = name.clone();
        fs::write(folder.path().join(name), secret()).unwrap();
    }
    fs::write(folder.path().join("node.toml"), file).unwrap();
    let mut command = greenroom(&["config", "check", "--json", "node.toml"]);
    let output = command.envs(variables).current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let config: Config = serde_json::from_slice(&output.stdout).unwrap();
    let Config { cluster, node, http, .. } = &config;
    assert_eq!((cluster.seeds.len(), cluster.bootstrap_expect), (3, 3));
    assert!(cluster.seeds.iter().all(|it| it.ends_with(&format!(":{}", node.listen.port()))));
    assert!(node.listen.ip().is_unspecified() && node.data_dir.starts_with("/var/lib/greenroom"));
    assert!(!cluster.allow_insecure && !http.allow_insecure);
    config
}

/// As `openssl rand -hex 32` writes one.
fn secret() -> String {
    (0..64).map(|_| fastrand::digit(16)).collect()
}

#[test]
fn both_dockerfiles_give_the_same_image() {
    let [full, host] = ["docker/Dockerfile", "docker/Dockerfile.host"].map(read);
    assert_eq!(full.split_once("\nENV ").unwrap().1, host.split_once("\nENV ").unwrap().1);
}

#[test]
fn the_compose_files_settings_are_valid() {
    let config = check(in_the_image(variables(&read("docker/compose.yaml"), ": ")), "");
    assert!(config.cluster.seeds.contains(&format!("{}:7101", config.node.name)));
}

#[test]
fn the_stateful_sets_settings_are_valid_and_its_pods_can_find_each_other_before_they_are_ready() {
    let text = read("kubernetes/greenroom.yaml");
    for pod_address in ["10.1.2.3", "fd00::3"] {
        let field = |path| format!("valueFrom: {{fieldRef: {{fieldPath: {path}}}}}");
        let text = text.replace(&field("metadata.name"), "value: greenroom-0");
        let text = text.replace(&field("status.podIP"), &format!("value: {pod_address}"));
        let found = variables(&text, "\nvalue: ");
        assert_eq!(found.len(), text.matches("name: GREENROOM_").count());
        let config = check(in_the_image(found), "");
        assert_eq!(config.cluster.seeds[0], format!("{}.greenroom-peers:7101", config.node.name));
    }
    for line in [
        "serviceName: greenroom-peers",
        "podManagementPolicy: Parallel",
        "publishNotReadyAddresses: true",
    ] {
        assert!(text.lines().any(|it| it.trim() == line), "{line}");
    }
}

#[test]
fn the_fly_files_settings_are_valid_and_each_seed_is_a_process_group() {
    let text = read("fly/fly.toml");
    let fly = text.parse::<toml::Table>().unwrap();
    let mut found = variables(&text, " = ");
    found.extend(["CLUSTER_SECRET", "HTTP_TOKEN"].map(|it| (format!("GREENROOM_{it}"), secret())));
    let app = fly["app"].as_str().unwrap();
    let files = fly["files"].as_array().unwrap();
    assert_eq!(files.len(), 3);
    for (number, file) in files.iter().enumerate() {
        let config = check(in_the_image(found.clone()), file["raw_value"].as_str().unwrap());
        let name = config.node.name.as_str();
        assert_eq!(file["processes"][0].as_str(), Some(name));
        assert_eq!(config.cluster.seeds[number], format!("{name}.process.{app}.internal:7101"));
    }
}

#[test]
fn the_systemd_units_settings_are_valid() {
    check(variables(&read("systemd/greenroom.service"), "="), &read("systemd/node.toml"));
}
