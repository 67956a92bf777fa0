//! Configurations, scenarios and load histories, as editors and spreadsheets save them.

use std::{fs, process::Command};

use tempfile::TempDir;

use crate::harness::{Node, greenroom, until};

/// The text as it is, and then in other ways to save it.
fn forms(text: &str) -> Vec<(&'static str, Vec<u8>)> {
    let windows = format!("\u{feff}{}\r\n\r\n", text.replace('\n', "\r\n"));
    vec![
        ("clean", text.into()),
        ("BOM", format!("\u{feff}{text}").into()),
        ("CRLF", text.replace('\n', "\r\n").into()),
        ("CR", text.replace('\n', "\r").into()),
        ("no last line end", text.trim_end().into()),
        ("blank lines", format!("\n{text}\n \t\n\n").into()),
        ("trailing spaces", text.replace('\n', " \t\n").into()),
        ("UTF-16LE", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16BE", windows.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("Notepad", windows.into()),
    ]
}

/// Saves `bytes` under a path with spaces and other scripts, and gives that to `command`.
fn read(mut command: Command, extension: &str, bytes: &[u8]) -> Result<String, String> {
    let root = TempDir::new().unwrap();
    let file = root.path().join("Büro Zürich").join("設定 (1)").with_extension(extension);
    fs::create_dir(file.parent().unwrap()).unwrap();
    fs::write(&file, bytes).unwrap();
    let output = command.arg(file).output().unwrap();
    match output.status.code() {
        Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
        Some(2) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}

/// What the command prints, which must be the same for every form.
#[track_caller]
fn read_in_every_form(command: impl Fn() -> Command, extension: &str, text: &str) -> String {
    let clean = read(command(), extension, text.as_bytes()).unwrap();
    for (form, bytes) in &forms(text)[1..] {
        assert_eq!(read(command(), extension, bytes).as_ref(), Ok(&clean), "{form}");
    }
    clean
}

fn check() -> Command {
    greenroom(&["config", "check"])
}

#[test]
fn a_configuration_reads_the_same_however_it_was_saved() {
    let text = "# Größe\n[cluster]\nname = 'Läden'\nlease = '1,5 Seconds'\n\
                [node]\nname = '東京-1'\ndata_dir = 'Daten/März'\n\
                [cache]\nmemory_limit = '512 mebibytes'\n";
    let printed = read_in_every_form(check, "toml", text);
    for value in ["Läden", "1s 500ms", "東京-1", "Daten/März", "512MiB"] {
        assert!(printed.contains(&format!(" = \"{value}\"\n")), "{value} is not in {printed}");
    }
}

#[test]
fn what_is_ambiguous_in_a_configuration_is_refused_with_its_line_and_its_cause() {
    for (line, cause) in [
        (&b"architect.sustain = '5M'"[..], "minutes or months"),
        (b"architect.sustain = 300", "has no unit"),
        (b"cache.memory_limit = '1,024 MB'", "thousands or a fraction"),
        (b"node.data_dir = '~/data'", "only a shell"),
        (b"```toml", "not TOML"),
        (b"node.zone = 'Z\xfcrich'", "Windows-1252"),
    ] {
        let error = read(check(), "toml", &[b"\r\n\r\n", line].concat()).unwrap_err();
        assert!(error.contains("設定 (1).toml:3: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn variables_from_a_file_with_crlf_lose_their_line_ends() {
    let with = |end: &str| {
        let variables = [("DATA_DIR", "data"), ("NAME", "a"), ("LISTEN", "127.0.0.1:7000")];
        let mut command = check();
        command
            .envs(variables.map(|it| (format!("GREENROOM_NODE_{}", it.0), [it.1, end].concat())));
        read(command, "toml", b"").unwrap()
    };
    assert_eq!([with("\r"), with("\r\n")], [with(""), with("")]);
}

#[test]
fn a_node_keeps_its_data_under_a_name_and_a_path_in_any_script() {
    let mut node = Node::new("東京-1");
    let variables =
        [("GREENROOM_NODE_DATA_DIR", "Daten/März 2024"), ("GREENROOM_CLUSTER_SHARDS", "4")];
    for count in 1..=2 {
        node.start(&variables);
        until(|| {
            let answer = node.client().ask("GET /readyz", "");
            (answer.status == 200).then_some(()).ok_or(answer.text())
        });
        let reply = node.client().json("POST /v1/entities/counter/k/add", r#"{"n": 1}"#);
        assert_eq!(reply["value"], count);
        assert_eq!(node.status().nodes[0].name.as_str(), "東京-1");
        assert_eq!(node.process().end_with(rustix::process::Signal::TERM), Some(0));
    }
    assert!(node.folder.path().join("Daten/März 2024").is_dir());
}

#[cfg(feature = "sim")]
#[test]
fn a_scenario_plays_the_same_however_it_was_saved() {
    let text = "description = 'Ausfall in Zürich'\nduration = '1 Second'\n[cluster]\nnodes = 1\n\
                [settings.cluster]\nshards = 2\n[[workload]]\nkind = 'counter'\nrate = 30\n";
    let simulator = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_greenroom-sim"));
        command.env_clear().arg("--json");
        command
    };
    let play = |bytes: &[u8]| {
        let report = read(simulator(), "toml", bytes).unwrap();
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        assert_eq!(report["passed"], true);
        report["trace_hash"].as_str().unwrap().to_owned()
    };
    let clean = play(text.as_bytes());
    assert_ne!(play(text.replace("1 Second", "2s").as_bytes()), clean);
    for (form, bytes) in &forms(text)[1..] {
        assert_eq!(play(bytes), clean, "{form}");
    }
}

#[test]
fn a_load_history_reads_the_same_however_it_was_saved() {
    let text = "Zeit;Aufträge;Größe\n13.01.2024 22:00;1.500,5;7\n13.01.2024 23:00;20;8\n";
    let plan = || greenroom(&["plan", "--export", "--load", "Aufträge", "--csv"]);
    let expected = "time,load\n2024-01-13T22:00:00Z,1500.5\n2024-01-13T23:00:00Z,20\n";
    assert_eq!(read_in_every_form(plan, "csv", text), expected);
    let latin_1: Vec<_> = text.chars().map(|c| c as u8).collect();
    let error = read(plan(), "csv", &latin_1).unwrap_err();
    assert!(
        error.contains("line 1: the text is not UTF-8") && error.contains("CSV UTF-8"),
        "{error}"
    );
}
