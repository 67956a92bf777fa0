//! HTTPS, between the commands and a node.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::{TOKEN, assert_ends, outcome, start, start_as};
use crate::harness::{Node, greenroom};

const CERTIFICATE: &str = "GREENROOM_HTTP_TLS_CERTIFICATE_FILE";
const KEY: &str = "GREENROOM_HTTP_TLS_KEY_FILE";

/// Writes `NAME-ca.pem`, and `NAME.pem` and `NAME.key` for `localhost`, as Windows would save them.
fn issue(node: &Node, name: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let own = CertificateParams::new(["localhost".to_owned()]);
    let own = own.unwrap().signed_by(&key, &authority).unwrap();
    for (end, pem) in
        [("-ca.pem", authority.pem()), (".pem", own.pem()), (".key", key.serialize_pem())]
    {
        let saved = format!("\u{feff}{}\r\n", pem.replace('\n', "\r\n"));
        fs::write(node.folder.path().join(format!("{name}{end}")), saved).unwrap();
    }
}

#[test]
fn commands_speak_tls_to_a_node_that_they_trust_and_to_no_other() {
    let mut node = Node::new("a");
    ["own", "other"].into_iter().for_each(|name| issue(&node, name));
    let settings = [(CERTIFICATE, "own.pem"), (KEY, "own.key"), ("GREENROOM_HTTP_TOKEN", TOKEN)];
    start_as(&mut node, &settings);
    let get = |origin: &str, options: &[&str]| {
        let url = format!("{origin}:{}", node.http.port());
        let mut command = greenroom(&["cache", "get", "k", "--url", &url]);
        command.args(options).env("GREENROOM_HTTP_TOKEN", TOKEN).current_dir(node.folder.path());
        command
    };
    let https = "https://localhost";
    let trusting = ["--ca-file", "own-ca.pem"];

    assert_ends(node.command(&["cache", "set", "k", "hello"]).envs(settings), 0, "");
    assert_ends(node.command(&["backup", "saved"]).envs(settings), 0, "");
    assert_ends(&mut get(https, &trusting), 0, "hello");
    assert_ends(get(https, &[]).env("GREENROOM_CA_FILE", "own-ca.pem"), 0, "hello");
    assert_ends(get(https, &[]).env("SSL_CERT_FILE", "own-ca.pem"), 0, "hello");

    assert_ends(get(https, &trusting).env("GREENROOM_HTTP_TOKEN", "x"), 1, "wrong_token");
    assert_ends(&mut get(https, &["--ca-file", "other-ca.pem"]), 1, "give --ca-file");
    assert_ends(&mut get("https://127.0.0.1", &trusting), 1, "a name that the certificate has");
    let mut other = node.command(&["status"]);
    assert_ends(other.envs(settings).env(CERTIFICATE, "other.pem"), 1, "is not the one in");
    assert_ends(&mut get("http://127.0.0.1", &[]), 2, "use https://");
    assert_ends(&mut get("http://127.0.0.1", &trusting), 2, "--ca-file needs https");
    assert_eq!(outcome(&mut node.client(), "GET /v1/cache/k", ""), "400 tls_required");

    let plain = start(&[]);
    let mut command = greenroom(&["status", "--url", &format!("https://{}", plain.http)]);
    assert_ends(command.args(trusting).current_dir(node.folder.path()), 1, "use http://");
}

#[test]
fn a_certificate_or_key_that_cannot_be_used_stops_the_node_before_it_stores_anything() {
    let node = Node::new("a");
    ["own", "other"].into_iter().for_each(|name| issue(&node, name));
    let file = |name: &str| node.folder.path().join(name);
    let key = fs::read_to_string(file("own.key")).unwrap();
    fs::write(file("short.key"), &key[..100]).unwrap();
    fs::write(file("locked.key"), key.replace("PRIVATE", "ENCRYPTED PRIVATE")).unwrap();
    for (certificate, key, cause) in [
        ("gone.pem", "own.key", "`http.tls_certificate_file`: cannot read \"gone.pem\""),
        ("own.key", "own.pem", "\"own.key\" has no certificate"),
        ("own.pem", "own.pem", "\"own.pem\" has no private key"),
        ("own.pem", "other.key", "\"other.key\" is not the key of"),
        ("own.pem", "short.key", "cut short"),
        ("own.pem", "locked.key", "passphrase"),
    ] {
        assert_ends(
            node.command(&["node"]).envs([(CERTIFICATE, certificate), (KEY, key)]),
            2,
            cause,
        );
    }
    assert!(!file("data").exists());
}
