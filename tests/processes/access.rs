//! Who may use the HTTP API, and how much.

mod limits;
mod routes;
mod tls;

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::harness::{Client, Node, greenroom};

const TOKEN: &str = "c2VzYW1l-0123456789";

/// A ready cluster of one, with few shards so that it starts quickly.
fn start(variables: &[(&str, &str)]) -> Node {
    let mut node = Node::new("a");
    start_as(&mut node, variables);
    node
}

fn start_as(node: &mut Node, variables: &[(&str, &str)]) {
    node.start(&[variables, &[("GREENROOM_CLUSTER_SHARDS", "2")]].concat());
    node.process().says("the node is ready");
}

/// The status and, for a problem, its code. Exactly those that invite a retry say when.
#[track_caller]
fn outcome(client: &mut Client, head: &str, body: impl AsRef<[u8]>) -> String {
    let answer = client.ask(head, body);
    assert_eq!(answer.headers.contains_key("retry-after"), matches!(answer.status, 429 | 503));
    let problem: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
    format!("{} {}", answer.status, problem["code"].as_str().unwrap_or_default()).trim().into()
}

/// The command exits with `code`, says `text`, and never shows the token.
#[track_caller]
fn assert_ends(command: &mut Command, code: i32, text: &str) {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(code), "{command:?}: {said}");
    assert!(said.contains(text) && !said.contains(TOKEN), "{command:?}: {said}");
}

/// What a browser sends for a foreign page is refused, and what it sends for the node's own is not.
/// The node has no token, and allows the host `shop.example`.
fn assert_keeps_out_foreign_pages(client: &mut Client, prefix: &str) {
    let host = "403 foreign_host";
    let origin = "403 foreign_origin";
    let write = format!("PUT {prefix}/v1/cache/page");
    let read = format!("GET {prefix}/v1/cache/page");
    for (headers, expected) in [
        ("Host: other.example:8101", host),
        ("Host: other.example\nOrigin: http://other.example\nSec-Fetch-Site: same-origin", host),
        ("Host: localhost.other.example", host),
        ("Host: 127.0.0.1.other.example", host),
        ("Host: other.example@localhost", host),
        ("Host: localhost\nHost: other.example", host),
        ("Host: 192.0.2.1", host),
        ("Origin: http://other.example\nContent-Type: text/plain", origin),
        ("Origin: null", origin),
        ("Host: localhost:8101\nOrigin: http://localhost:3000", origin),
        ("Sec-Fetch-Site: cross-site", origin),
        ("Sec-Fetch-Site: same-site", origin),
    ] {
        for request in [&write, &read] {
            let head = format!("{request}\n{headers}");
            assert_eq!(outcome(client, &head, "v"), expected, "{head}");
        }
    }
    assert_eq!(outcome(client, &read, ""), "404 no_value");
    for headers in [
        "Host: 127.0.0.1:8101\nOrigin: http://127.0.0.1:8101\nSec-Fetch-Site: same-origin",
        "Host: [::1]:8101\nSec-Fetch-Site: none",
        "Host: LocalHost.",
        "Host: shop.example:443",
        "Host: 127.0.0.1:8101\nOrigin: https://shop.example",
    ] {
        assert_eq!(outcome(client, &format!("{write}\n{headers}"), "v"), "204", "{headers}");
    }
    assert_eq!(outcome(client, &format!("GET {prefix}/healthz\nHost: 192.0.2.1"), ""), "200");
}

#[test]
fn without_a_token_a_foreign_page_can_neither_write_nor_read() {
    let node = start(&[("GREENROOM_HTTP_ALLOWED_HOSTS", "Shop.example")]);
    assert_keeps_out_foreign_pages(&mut node.client(), "");
}

#[test]
fn the_token_is_checked_before_the_body_is_read_and_is_never_shown() {
    let mut node = start(&[("GREENROOM_HTTP_TOKEN", TOKEN)]);
    let add = "POST /v1/entities/counter/1/add";
    for headers in ["Content-Length: 8", "Content-Length: 8\nExpect: 100-continue"] {
        let mut stranger = Client::connect(node.http);
        let head = stranger.compose(&format!("{add}\n{headers}"));
        assert_eq!(stranger.exchange(head.as_bytes()).status, 401);
    }
    let mut client = Client::connect(node.http);
    for (header, expected) in [
        (format!("Authorization: Basic {TOKEN}"), "401 no_token"),
        (format!("Authorization: {TOKEN}"), "401 no_token"),
        (format!("Authorization: Bearer {TOKEN}\nAuthorization: Bearer x"), "401 no_token"),
        (format!("Authorization: Bearer {TOKEN}0"), "401 wrong_token"),
        (format!("Authorization: Bearer {}", &TOKEN[..TOKEN.len() - 1]), "401 wrong_token"),
        (format!("Authorization: Bearer {}", TOKEN.to_uppercase()), "401 wrong_token"),
        (format!("Authorization: bearer  {TOKEN}\nHost: any.example"), "200"),
    ] {
        assert_eq!(outcome(&mut client, &format!("{add}\n{header}"), r#"{"n": 1}"#), expected);
    }
    // A client that sends everything before it reads gets its answer too.
    assert_eq!(outcome(&mut client, add, vec![b' '; 16 << 20]), "401 no_token");

    let mut owner = node.client();
    assert_eq!(owner.json("POST /v1/entities/counter/1/get", ""), json!({"value": 1}));
    let shown = ["GET /metrics", "GET /v1/cluster"].map(|head| owner.ask(head, "").text());
    assert!(!(shown.concat() + &node.process().stderr()).contains(TOKEN));
}

#[test]
fn commands_take_the_token_from_the_configuration_a_variable_or_a_file() {
    let mut node = Node::new("a");
    let [file, settings] = ["clé", "node.toml"].map(|it| node.folder.path().join(it));
    fs::write(&file, format!("\u{feff}{TOKEN}\r\n")).unwrap();
    fs::write(&settings, fs::read_to_string(&settings).unwrap() + "token_file = 'clé'\n").unwrap();
    start_as(&mut node, &[]);
    let url = node.http.to_string();
    let get = || greenroom(&["cache", "get", "k", "--url", &url]);

    assert_ends(&mut node.command(&["cache", "set", "k", "hello"]), 0, "");
    assert_ends(get().env("GREENROOM_HTTP_TOKEN", TOKEN), 0, "hello");
    assert_ends(get().env("GREENROOM_HTTP_TOKEN_FILE", &file), 0, "hello");
    assert_ends(get().env("GREENROOM_HTTP_TOKEN", "x").arg("--token-file").arg(&file), 0, "hello");
    assert_ends(&mut node.command(&["backup", "saved"]), 0, "");

    assert_ends(&mut get(), 1, "asks for a token");
    assert_ends(get().env("GREENROOM_HTTP_TOKEN", "x"), 1, "does not accept this token");
    assert_ends(get().arg("--token-file").arg(file.with_extension("gone")), 2, "cannot read");
    assert_ends(get().args(["--token", "x"]), 2, "--token-file");
}

#[test]
fn a_setting_that_cannot_be_used_is_refused_with_the_cause() {
    let node = Node::new("a");
    let non_ascii = format!("{TOKEN}é");
    for (key, value, cause) in [
        ("TOKEN", " ", "empty"),
        ("TOKEN", "<hidden>", "http.token"),
        ("TOKEN", &non_ascii, "ASCII"),
        ("TOKEN_FILE", "gone", "cannot read the file"),
        ("ALLOWED_HOSTS", "https://shop.example", "without scheme or port"),
        ("TLS_KEY_FILE", "key.pem", "http.tls_certificate_file"),
        ("BODY_MEMORY_LIMIT", "1KiB", "out of range"),
        ("REQUESTS_MAX", "0", "out of range"),
    ] {
        let mut check = node.command(&["config", "check"]);
        assert_ends(check.env(format!("GREENROOM_HTTP_{key}"), value), 2, cause);
    }
    for (key, value) in [("TOKEN", TOKEN), ("ALLOW_INSECURE", "true")] {
        let mut check = node.command(&["config", "check"]);
        check.env("GREENROOM_HTTP_LISTEN", "0.0.0.0:8101");
        assert_ends(check.env(format!("GREENROOM_HTTP_{key}"), value), 0, "valid");
    }
}
