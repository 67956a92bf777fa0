//! What holds for every route, on a node's own port and nested in an application's server.
//!
//! The routes are read from the router itself, so that a new one cannot escape these tests.

use std::{collections::BTreeSet, net::SocketAddr};

use greenroom::{Config, config::HttpConfig, http};
use serde_json::Value;
use tempfile::TempDir;
use tokio::{net::TcpListener, runtime::Runtime};

use super::{TOKEN, assert_keeps_out_foreign_pages, outcome, start};
use crate::harness::{Client, PATIENCE};

const PREFIX: &str = "/ops/actors";
const METHODS: [&str; 8] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE"];

/// An application's own axum server, with the API under [`PREFIX`].
struct HostApplication {
    address: SocketAddr,
    /// Those of the API, as axum writes them.
    paths: BTreeSet<String>,
    node: greenroom::Node,
    runtime: Runtime,
    _folder: TempDir,
}

impl HostApplication {
    fn start(adjust: impl FnOnce(&mut HttpConfig)) -> Self {
        let runtime = Runtime::new().unwrap();
        let folder = TempDir::new().unwrap();
        let mut config = Config::default();
        config.cluster.shards = 2;
        config.node.data_dir = folder.path().into();
        config.node.listen.set_port(0);
        adjust(&mut config.http);
        let (node, address, paths) = runtime.block_on(async {
            let builder = greenroom::demo::describe(greenroom::Node::builder(config));
            let node = builder.start().await.unwrap();
            node.ready(PATIENCE).await.unwrap();
            let api = http::router(node.clone());
            let listener = TcpListener::bind("127.0.0.1:0");
            let paths = paths(&api);
            let listener = listener.await.unwrap();
            let address = listener.local_addr().unwrap();
            let own = axum::Router::new().route("/shop", axum::routing::get(async || "open"));
            tokio::spawn(axum::serve(listener, own.nest(PREFIX, api)).into_future());
            (node, address, paths)
        });
        Self { address, paths, node, runtime, _folder: folder }
    }
}

impl Drop for HostApplication {
    fn drop(&mut self) {
        let _ = self.runtime.block_on(self.node.abort());
    }
}

/// axum lists a router's paths only in its debug output.
fn paths(router: &axum::Router) -> BTreeSet<String> {
    let text = format!("{router:?}");
    let (routes, _) = text.split_once("fallback_router").unwrap();
    let paths = routes.split('"').filter(|it| it.starts_with('/'));
    let paths: BTreeSet<_> = paths.map(str::to_owned).collect();
    assert!(paths.contains("/healthz") && paths.contains("/v1/cache/{*key}"), "{text}");
    paths
}

/// With a well-formed value for each parameter.
fn example(path: &str) -> String {
    let segments = path.split('/').map(|segment| match segment {
        "{type}" => "order".to_owned(),
        "{id}" => "0".repeat(32),
        "{token}" => "0".repeat(64),
        _ if segment.starts_with('{') => "a".to_owned(),
        _ => segment.to_owned(),
    });
    segments.collect::<Vec<_>>().join("/")
}

fn is_page(path: &str) -> bool {
    path == "/" || path == "/dashboard" || path.starts_with("/dashboard/")
}

fn assert_guarded(address: SocketAddr, prefix: &str, paths: &BTreeSet<String>) {
    for token in [None, Some("wrong")] {
        let mut client = Client::connect(address).with_token(token);
        for path in paths.iter().map(String::as_str).chain(["/v1/no-such-route"]) {
            let is_open = matches!(path, "/healthz" | "/readyz") || is_page(path);
            let nested = format!("{prefix}{}", example(path));
            let target = if path == "/" && !prefix.is_empty() { prefix } else { &nested };
            for method in METHODS {
                client.send(client.compose(&format!("{method} {target}")).as_bytes());
                let answer =
                    if method == "HEAD" { client.receive_head() } else { client.receive() };
                let challenge = answer.headers.get("www-authenticate");
                let is_challenged = challenge.is_some_and(|it| it.starts_with("Bearer "));
                let seen = (answer.status == 401, is_challenged);
                assert_eq!(seen, (!is_open, !is_open), "{method} {target}: {}", answer.status);
            }
        }
    }
    let mut owner = Client::connect(address).with_token(Some(TOKEN));
    assert_eq!(outcome(&mut owner, &format!("GET {prefix}/v1/cache/a"), ""), "404 no_value");
    assert_eq!(owner.json(&format!("GET {prefix}/v1/workflows"), "")["workflows"][0], Value::Null);
}

#[test]
fn every_route_and_method_refuses_a_missing_or_wrong_token_wherever_it_is_mounted() {
    let host = HostApplication::start(|http| http.token = Some(TOKEN.into()));
    assert_guarded(host.address, PREFIX, &host.paths);
    assert_eq!(Client::connect(host.address).ask("GET /shop", "").text(), "open");

    let node = start(&[("GREENROOM_HTTP_TOKEN", TOKEN)]);
    assert_guarded(node.http, "", &host.paths);
}

#[test]
fn a_nested_router_keeps_out_foreign_pages_and_keeps_its_limits() {
    let host = HostApplication::start(|http| http.allowed_hosts = vec!["shop.example".into()]);
    let mut client = Client::connect(host.address);
    assert_keeps_out_foreign_pages(&mut client, PREFIX);
    let add = format!("POST {PREFIX}/v1/entities/counter/1/add");
    assert_eq!(outcome(&mut client, &add, vec![b' '; 16 << 20]), "413 too_large");
    assert_eq!(outcome(&mut client, &add, "[".repeat(100_000)), "400 too_deep");
    assert_eq!(client.json(&add, r#"{"n": 2}"#)["value"], 2);
    let document = client.json(&format!("GET {PREFIX}/v1/openapi.json"), "");
    assert_eq!(document["servers"][0]["url"], PREFIX);

    let host = HostApplication::start(|http| http.rate_limit = 1);
    let mut client = Client::connect(host.address);
    let mut ask = |path| outcome(&mut client, &format!("GET {PREFIX}{path}"), "");
    assert!((0..1000).any(|_| ask("/v1/queues") == "429 rate_limited"));
    assert_eq!(["/healthz", "/metrics", "/v1/scaling"].map(ask), ["200"; 3]);
}

#[test]
fn the_openapi_document_has_exactly_the_routers_paths_methods_and_query_parameters() {
    let host = HostApplication::start(|_| {});
    let mut client = Client::connect(host.address);
    let document = client.json(&format!("GET {PREFIX}/v1/openapi.json"), "");

    let mut served = BTreeSet::new();
    // `/v1/cache/` only explains that a key is missing.
    let is_api = |path: &&String| {
        !is_page(path) && !path.starts_with("/v1/dashboard/") && *path != "/v1/cache/"
    };
    for path in host.paths.iter().filter(is_api) {
        let target = format!("{PREFIX}{}", example(path));
        let path = path.replace("{*", "{");
        let allowed = client.ask(&format!("TRACE {target}"), "").headers["allow"].clone();
        for method in allowed.split(',').filter(|&method| method != "HEAD") {
            served.insert(format!("{method} {path}"));
            // The refusal of an unknown parameter quotes the known ones.
            let refusal = client.ask(&format!("{method} {target}?unheard=1"), "");
            let text = if refusal.status == 400 { refusal.text() } else { String::new() };
            let known = text.split('`').skip(1).step_by(2).filter(|&name| name != "unheard");
            served.extend(known.map(|name| format!("{path}?{name}")));
        }
    }

    let mut described = BTreeSet::new();
    for (path, item) in document["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap().iter().filter(|it| it.1.is_object()) {
            described.insert(format!("{} {path}", method.to_uppercase()));
            let parameters = operation["parameters"].as_array().into_iter().flatten();
            let names = parameters.filter(|it| it["in"] == "query").map(|it| &it["name"]);
            described.extend(names.map(|name| format!("{path}?{}", name.as_str().unwrap())));
            let is_open = matches!(path.as_str(), "/healthz" | "/readyz");
            assert_eq!(operation["security"].is_array(), is_open, "{path}");
        }
    }
    let missing = served.difference(&described);
    let invented = described.difference(&served);
    assert_eq!(Vec::from_iter(missing), [""; 0], "these are not in src/http/openapi.json");
    assert_eq!(Vec::from_iter(invented), [""; 0], "these are not served");
}
