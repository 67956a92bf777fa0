use std::{fs, net::SocketAddr, path::PathBuf, time::Duration};

use serde::Deserialize;

use super::*;
use crate::{codec::units, ids::NodeName};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Sample {
    cluster: Cluster,
    node: Node,
    node_cache: NodeCache,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Cluster {
    name: String,
    seeds: Vec<String>,
    replicas: u8,
    secret: Option<String>,
    #[serde(with = "units::duration")]
    down_after: Duration,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Node {
    name: Option<NodeName>,
    listen: Option<SocketAddr>,
    data_dir: PathBuf,
    cores: Vec<String>,
    hosts: bool,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct NodeCache {
    #[serde(with = "units::size")]
    limit: u64,
    share: f64,
}

impl Settings for Sample {
    fn check(&self) -> Result<(), Invalid> {
        match self.cluster.replicas {
            ..=7 => Ok(()),
            _ => Err(too_many()),
        }
    }
}

fn too_many() -> Invalid {
    Invalid { key: "cluster.replicas", problem: "too many".into(), suggestion: "use 3".into() }
}

/// Errors call the file `a.toml`.
fn read(file: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Result<Sample, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.toml");
    fs::write(&path, file).unwrap();
    let variables = variables.iter().map(|(name, value)| (name.into(), value.into()));
    let error = |error: ConfigError| error.to_string().replace(path.to_str().unwrap(), "a.toml");
    load(Some(&path), variables).map_err(error)
}

#[track_caller]
fn assert_refused(result: Result<Sample, String>, parts: &[&str]) {
    let error = result.unwrap_err();
    assert!(parts.iter().all(|part| error.contains(part)), "{parts:?} are not all in:\n{error}");
}

#[test]
fn nothing_gives_the_defaults() {
    assert_eq!(load::<Sample>(None, []).unwrap(), Sample::default());
    assert_eq!(read("", &[]).unwrap(), Sample::default());
}

#[test]
fn an_error_gives_file_line_and_suggestion() {
    assert_eq!(
        read("[cluster]\n\nreplicsa = 3\n", &[]).unwrap_err(),
        "a.toml:3: unknown key `replicsa` in [cluster]\n  3 | replicsa = 3\n  help: did you mean `replicas`?"
    );
}

#[test]
fn a_wrong_name_is_refused_with_the_right_one() {
    for (file, line, suggestion) in [
        ("[clsuter]", 1, "did you mean `cluster`?"),
        ("[Node]", 1, "did you mean `node`?"),
        ("[database]", 1, "use one of cluster, node, node_cache"),
        ("replicas = 3", 1, "`replicas` is neither a section nor inside one"),
        ("name = 'a'", 1, "`name` is neither a section nor inside one"),
        ("[[node]]", 1, "`node` is neither a section"),
        ("cluster = ['shop']", 1, "`cluster` is neither a section"),
        ("[node]\nreplicas = 3", 2, "unknown key `replicas` in [node]"),
        ("[node]\ndata-dir = 'a'", 2, "did you mean `data_dir`?"),
        (
            "[node]\nzzz = 1\naaa = 1",
            3,
            "`aaa` in [node]\n  3 | aaa = 1\n  help: use one of name, listen, data_dir",
        ),
        ("\n\ncluster.seed = []", 3, "did you mean `seeds`?"),
    ] {
        assert_refused(read(file, &[]), &[&format!("a.toml:{line}: "), suggestion]);
    }
}

#[test]
fn a_wrong_value_is_refused_with_the_form_that_is_expected() {
    for (section, line, suggestion) in [
        ("cluster", "replicas = '3'", r#"string "3", expected u8"#),
        ("cluster", "replicas = -1", "integer `-1`, expected u8"),
        ("cluster", "replicas = 99999999999999999999999", "`cluster.replicas`"),
        ("cluster", "replicas = 9", "`cluster.replicas`: too many"),
        ("cluster", "name = 2030-01-01", "expected a string"),
        ("cluster", "seeds = 'a:1'", "expected a sequence"),
        ("cluster", "down_after = 30", r#"write "30s""#),
        ("node", "hosts = 'yes'", "expected a boolean"),
        ("node", "name = 'a b'", "without spaces"),
        ("node", "listen = 'localhost'", "invalid socket address"),
        ("node_cache", "limit = 'lots'", "256MiB"),
    ] {
        let shown = format!("\n  2 | {line}");
        assert_refused(
            read(format!("[{section}]\n{line}\n"), &[]),
            &["a.toml:2: ", &shown, suggestion],
        );
    }
    assert_refused(read("[cluster]\nseeds = [\n'a',\n7,\n]", &[]), &["a.toml:4: `cluster.seeds`"]);
}

#[test]
fn broken_syntax_is_refused_with_its_cause() {
    for (line, cause) in [
        ("name = shop", "column 8: string values must be quoted"),
        ("down_after = 30s", "column 14: string values must be quoted"),
        ("name = “shop”", "column 8: string values must be quoted"),
        ("name\u{a0}= 'shop'", "column 5: invalid unquoted key"),
        (r#"name = "C:\data""#, "column 12: missing escaped value"),
        ("name: shop", "expected `=`"),
        ("seeds = ['a'", "unclosed array"),
        ("[cluster]", "duplicate key"),
    ] {
        assert_refused(read(format!("[cluster]\n{line}\n"), &[]), &["a.toml:2: ", cause]);
    }
}

#[test]
fn messages_carry_no_control_characters_no_secrets_and_no_endless_lines() {
    for file in ["\u{1b}[2J = 1", r#""\u001b\n\u202e" = 1"#, &"x".repeat(100_000)] {
        let error = read(file, &[]).unwrap_err();
        assert!(error.lines().count() <= 3 && error.len() < 2_000, "{error}");
        assert!(!error.contains(['\u{1b}', '\u{202e}']), "{error}");
    }
    for line in
        ["secert = '4242'", "secret = 4242", "secret='4242", "secret: 4242", "token = “4242”"]
    {
        let error = read(format!("[cluster]\n{line}"), &[]).unwrap_err();
        assert!(error.starts_with("a.toml:2") && !error.contains("4242"), "{error}");
    }
}

#[test]
fn a_secret_is_not_shown_with_a_mistake_beside_it() {
    for file in [
        "cluster = { secret = '4242', replcas = 3 }",
        "cluster = { secret = '4242', replicas = 9 }",
        "cluster = { secret = '''\n4242''', replcas = 3 }",
        "[cluster]\nsecret = [\n'4242',\n]",
        "[cluster]\nsecret = '''\n4242",
        "secret = '4242'",
    ] {
        let error = read(file, &[]).unwrap_err();
        assert!(error.starts_with("a.toml:") && !error.contains("4242"), "{error}");
    }
}

/// A variable's type comes from its key's default, which fails for an optional number.
#[test]
fn every_real_key_takes_a_variable() {
    let defaults = serde_json::to_value(crate::Config::default()).unwrap();
    for (section, keys) in defaults.as_object().unwrap() {
        for (key, default) in keys.as_object().unwrap() {
            let text = match default {
                Value::Null | Value::Array(_) => "1".into(),
                Value::String(text) => text.clone(),
                other => other.to_string(),
            };
            let name = format!("GREENROOM_{section}_{key}").to_uppercase();
            let outcome = load::<crate::Config>(None, [(name.into(), text.into())]);
            let error = outcome.err().map(|error| error.to_string()).unwrap_or_default();
            assert!(!error.contains("expected") && !error.contains("unknown key"), "{error}");
        }
    }
}

#[test]
fn every_editors_file_reads_the_same() {
    let clean = "# “é”\n[cluster]\nname = '''商店 🦀\n'''\n";
    let expected = read(clean, &[]).unwrap();
    assert_eq!(expected.cluster.name, "商店 🦀\n");
    for text in [clean.into(), clean.replace('\n', "\r\n")] {
        let marked = format!("\u{feff}{text}");
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let utf16 = |text: &str| text.encode_utf16().flat_map(order).collect::<Vec<_>>();
            assert_eq!(read(utf16(&marked), &[]).as_ref(), Ok(&expected));
            assert_refused(read(utf16(&text), &[]), &["without a byte order mark", "as UTF-8"]);
        }
        for utf8 in [marked, text] {
            assert_eq!(read(utf8, &[]).as_ref(), Ok(&expected));
        }
    }
    assert_refused(read("\u{feff}# é\r\n[node]\r\nx = 1\r\n", &[]), &["a.toml:3: ", "3 | x = 1\n"]);
}

#[test]
fn a_file_that_is_no_text_is_refused_with_its_cause() {
    assert_refused(read(b"[node]\nname = 'caf\xe9'", &[]), &["a.toml:2: ", "Latin-1", "as UTF-8"]);
    assert_refused(read(b"\xff\xfe\0\0#\0\0\0", &[]), &["UTF-32"]);
    assert_refused(read(b"\xff\xfe#\0a", &[]), &["UTF-16, but is cut short"]);
    assert_refused(read(vec![b'#'; 2 << 20], &[]), &["larger than 1 MiB"]);

    let folder = tempfile::tempdir().unwrap();
    let at = |path: &Path| load(Some(path), []).map_err(|error| error.to_string());
    assert_refused(at(folder.path()), &["Is a directory"]);
    assert_refused(at(&folder.path().join("b.toml")), &["b.toml: cannot read it: No such file"]);
}

#[test]
fn a_mangled_file_never_panics() {
    let clean =
        "[cluster]\nname = \"é商\"\nseeds = [\"a\", 'b']\n[node]\ncores = ['1']\n".as_bytes();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1_000 {
        let mut file = clean[..random.usize(1..=clean.len())].to_vec();
        let at = random.usize(..file.len());
        file[at] = random.u8(..);
        assert!(read(file, &[]).err().is_none_or(|error| error.starts_with("a.toml:")));
    }
}

#[test]
fn a_variable_overrides_a_key_in_the_form_of_its_type() {
    let variables = [
        ("GREENROOM_CLUSTER_NAME", "1"),
        ("GREENROOM_CLUSTER_SECRET", r#"["true"#),
        ("GREENROOM_CLUSTER_REPLICAS", "5"),
        ("GREENROOM_CLUSTER_DOWN_AFTER", "1m 30s"),
        ("GREENROOM_NODE_NAME", "true"),
        ("GREENROOM_NODE_HOSTS", "true"),
        ("GREENROOM_NODE_CORES", "0, 2"),
        ("GREENROOM_NODE_CACHE_LIMIT", "1024"),
        ("GREENROOM_NODE_CACHE_SHARE", "0.5"),
    ];
    let same = r#"
        cluster = { name = "1", secret = '["true', replicas = 5, down_after = "90s", seeds = ["a"] }
        node = { name = "true", hosts = true, cores = ["0", "2"] }
        node_cache = { limit = "1KiB", share = 0.5 }
    "#;
    let overridden = read("[cluster]\nreplicas = 1\nseeds = ['a']", &variables);
    assert_eq!(overridden.unwrap(), read(same, &[]).unwrap());
}

#[test]
fn a_list_is_comma_separated_or_an_array() {
    let lists: [(&str, &[&str]); 5] = [
        ("a:1", &["a:1"]),
        ("[::1]:7, b:2,", &["[::1]:7", "b:2"]),
        (r#"["a,b", 'c']"#, &["a,b", "c"]),
        ("1,2", &["1", "2"]),
        ("", &[]),
    ];
    for (text, seeds) in lists {
        assert_eq!(read("", &[("GREENROOM_CLUSTER_SEEDS", text)]).unwrap().cluster.seeds, seeds);
    }
}

#[test]
fn an_error_in_a_variable_names_it() {
    for (name, value, cause) in [
        ("GREENROOM_CLUSTER_REPLICAS", "three", "expected u8"),
        ("GREENROOM_CLUSTER_REPLICAS", "", "expected u8"),
        ("GREENROOM_CLUSTER_REPLICAS", "300", "integer `300`"),
        ("GREENROOM_CLUSTER_REPLICAS", "9", "too many"),
        ("GREENROOM_CLUSTER_DOWN_AFTER", "30", r#""30s""#),
        ("GREENROOM_CLUSTER_SEEDS", r#"["a", "b""#, "expected a sequence"),
        ("GREENROOM_CLUSTER_SECERT", "x", "did you mean `secret`?"),
        ("GREENROOM_NODE_SEEDS", "x", "unknown key `seeds` in [node]"),
    ] {
        let result = read("[cluster]\nreplicas = 3", &[(name, value)]);
        assert_refused(result, &[&format!("environment variable {name}: "), cause]);
    }
}

#[test]
fn other_programs_variables_are_ignored() {
    let variables = [
        ("GREENROOM_NODE_SERVICE_HOST", "127.0.0.1"),
        ("GREENROOM_NODE_SERVICE_PORT_PEERS", "7101"),
        ("GREENROOM_NODE_PORT", "tcp://127.0.0.1:7101"),
        ("GREENROOM_CLUSTER_PORT_7101_TCP_ADDR", "127.0.0.1"),
        ("GREENROOM_LOG", "debug"),
        ("GREENROOM_NODES_COUNT", "3"),
        ("CLUSTER_NAME", "x"),
    ];
    assert_eq!(read("", &variables).unwrap(), Sample::default());
}

#[cfg(unix)]
#[test]
fn only_our_own_variables_must_be_utf8() {
    let bytes = || <OsString as std::os::unix::ffi::OsStringExt>::from_vec(vec![0xe9]);
    assert!(load::<Sample>(None, [(bytes(), bytes())]).is_ok());
    let ours = load(None, [("GREENROOM_CLUSTER_NAME".into(), bytes())]);
    assert_refused(
        ours.map_err(|error| error.to_string()),
        &["GREENROOM_CLUSTER_NAME", "not UTF-8"],
    );
}

#[test]
fn settings_built_in_code_are_refused_in_the_same_words() {
    let error = ConfigError::from(too_many());
    assert_eq!(error.to_string(), "`cluster.replicas`: too many\n  help: use 3");
}
