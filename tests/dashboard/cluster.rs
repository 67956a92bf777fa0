//! Three processes with a token, under load.

use rustix::process::Signal;
use serde_json::json;

use crate::{
    MARKUP, assert_clean, assert_is_text,
    browser::{Browser, ENTER, RIGHT},
    go_to,
    harness::{Cluster, Node},
    load::Load,
};

pub const TOKEN: &str = "a-token-of-the-dashboard-test-0123456789";

const SETTINGS: [(&str, &str); 3] = [
    ("GREENROOM_HTTP_TOKEN", TOKEN),
    ("GREENROOM_CLUSTER_SHARDS", "24"),
    // A browser that starts can starve the nodes of a small machine.
    ("GREENROOM_CLUSTER_LEASE", "3s"),
];

/// One story, since a cluster and a browser take seconds to start.
#[test]
fn an_operator_signs_in_sees_every_view_and_watches_nodes_die() {
    let mut cluster = Cluster::start(3, &SETTINGS);
    let base = format!("http://{}/", cluster.nodes[0].http);
    cluster.nodes[0].process().says(&format!("the dashboard is at {base}"));
    let load = Load::start("", || cluster.nodes[1].client());
    let browser = Browser::start();
    browser.open(&base);

    signs_in(&browser);
    assert_clean(&browser, &base, &["401 (Unauthorized)"]);
    sees_the_ring_and_the_load(&browser, &cluster.nodes[0]);
    sees_restarts(&browser, &cluster.nodes[2]);
    sees_decisions(&browser);
    sees_that_the_forecast_needs_history(&browser);
    sees_workflows(&browser, &cluster.nodes[1]);
    fits_a_narrow_window(&browser);
    assert_clean(&browser, &base, &[]);

    go_to(&browser, "overview");
    cluster.nodes[2].process().end_with(Signal::KILL);
    browser.shows("#nodes tbody tr", &["c down"]);
    browser.shows("#health", &["c is down"]);
    browser.shows(".tiles div", &["Shards served 24 / 24"]);
    browser.shows("#moves li", &["lead", "c →"]);
    browser.wait("#ring .arrow", |arrows| arrows.iter().any(|it| it.contains("from c")));
    browser.screenshot("failover");
    cluster.nodes[2].start(&SETTINGS);
    browser.shows("#nodes tbody tr", &["c up"]);
    assert_clean(&browser, &base, &[]);

    drop(load);
    cluster.nodes[0].process().end_with(Signal::KILL);
    browser.shows("#outage", &["Node a, which serves this page, does not answer"]);
    assert_eq!(browser.texts("#nodes tbody tr").len(), 3, "the last view stays");
    browser.screenshot("away");
    cluster.nodes[0].start(&SETTINGS);
    browser.shows("#health", &["Healthy"]);
    assert_eq!(browser.texts("#outage"), [""]);
    assert_clean(&browser, &base, &["net::ERR_"]);

    browser.click("#leave");
    browser.shows("#sign-in", &["Token"]);
    assert_eq!(browser.run("return sessionStorage.length + localStorage.length", ()), 0);
}

fn signs_in(browser: &Browser) {
    browser.shows("#sign-in", &["Token"]);
    browser.press("#token", &format!("not-{TOKEN}{ENTER}"));
    browser.shows("#sign-in [role=alert]", &["refused"]);
    assert_eq!(browser.texts("#nodes"), [""; 0]);
    browser.screenshot("sign-in");
    browser.run("document.querySelector('#token').value = ''", ());
    browser.press("#token", &format!("{TOKEN}{ENTER}"));
    browser.shows("#health", &["Healthy"]);
}

fn sees_the_ring_and_the_load(browser: &Browser, node: &Node) {
    browser.shows("main > header", &["Cluster shop, seen from a"]);
    browser.wait("#ring .name", |names| {
        names.iter().cloned().eq(node.leads().iter().map(|(name, led)| format!("{name} · {led}")))
    });
    browser.wait("#ring .lead", |leads| leads.len() == 24);
    browser.wait("#ring .copy", |copies| copies.len() == 48);
    browser.press("#ring > svg", RIGHT);
    browser.shows("#ring > p", &["Shard", "replicas a b c"]);
    browser.run("document.activeElement.blur()", ());

    // Only node b has load.
    let reading = |chart: usize, test: fn(f64) -> bool| {
        let selector = format!("#load figure:nth-child({chart}) .key:nth-of-type(2) output");
        let number = |text: &String| text.split(' ').next()?.replace(',', "").parse().ok();
        browser.wait(&selector, |texts| texts.first().and_then(number).is_some_and(test));
    };
    reading(1, |percent| (0.0..=100.0).contains(&percent));
    reading(2, |messages| messages > 5.0);
    reading(3, |latency| latency > 0.0);
    reading(6, |workers| workers > 2.0);

    // A page that has just been opened has the time before it too, and still has the token.
    browser.reload();
    let script = "return document.querySelector('#load figure:nth-child(2) .line.colour-1')
        .getAttribute('d').split('L').length";
    browser.shows("#load", &["Run queues", "Mailbox depth"]);
    assert!(browser.run(script, ()).as_u64() > Some(1));
    browser.screenshot("overview");
}

fn sees_restarts(browser: &Browser, other: &Node) {
    for _ in 0..2 {
        assert_eq!(other.client().ask("POST /v1/pools/jobs/run", r#"{"panic": true}"#).status, 500);
    }
    go_to(browser, "supervision");
    browser.click(".choices a[href$='node=c']");
    browser.shows("#tree tr", &["jobs pool", " 2 panicked: the job was asked to panic"]);
    browser.shows("#failures tr", &["jobs 2"]);
    browser.screenshot("supervision");
    browser.press("#tree button", ENTER);
    browser.wait("#tree tbody tr", |rows| rows.len() == 1);
    assert_eq!(browser.run("return document.activeElement.ariaExpanded", ()), "false");
}

fn sees_decisions(browser: &Browser) {
    go_to(browser, "architect");
    browser.wait("#decisions ol > li", |all| {
        let is_measured = |it: &&String| it.contains("Predicted") && !it.contains("measured");
        all.iter().filter(is_measured).any(|it| it.starts_with("Add workers jobs"))
    });
    browser.screenshot("architect");
}

fn sees_that_the_forecast_needs_history(browser: &Browser) {
    go_to(browser, "capacity");
    browser.shows("#forecast", &["needs 21 days of history"]);
    browser.shows("#horizons tr", &["1 year", "of 379 days"]);
    browser.screenshot("capacity-at-first");
}

fn sees_workflows(browser: &Browser, node: &Node) {
    go_to(browser, "workflows");
    browser.shows("#workflows", &["No workflows yet"]);
    let id: String = MARKUP.bytes().map(|byte| format!("%{byte:02X}")).collect();
    let decision = json!({ "note": MARKUP, "sum": u64::MAX }).to_string();
    for (path, body) in [
        ("order/order-1".to_owned(), r#"{"step_ms": 40}"#),
        ("order/order-2".to_owned(), r#"{"step_ms": 40, "fail_at": "fulfil"}"#),
        (format!("approval/{id}"), r#"{"timeout_ms": 3600000}"#),
    ] {
        assert_eq!(node.client().ask(&format!("POST /v1/workflows/{path}"), body).status, 201);
    }
    browser.shows("#workflows tr", &["order-1 order completed"]);
    assert_is_text(browser, "#workflows a");
    browser.screenshot("workflows");

    browser.click("#workflows a[href*='of=approval']");
    browser.shows(".subject", &[MARKUP, "running"]);
    let signal = format!("POST /v1/workflows/approval/{id}/signals/decision");
    assert_eq!(node.client().ask(&signal, decision).status, 202);
    browser.shows(".subject", &["completed"]);
    browser.click("#history summary");
    browser.shows("#history tr", &["Signal received", "<blink>&amp;", &u64::MAX.to_string()]);
    assert_is_text(browser, ".subject");

    go_to(browser, "workflows");
    browser.click(".choices a[href$='status=failed']");
    browser.wait("#workflows td a", |ids| ids == ["order-2"]);
    browser.click("#workflows td a");
    browser.shows("#history tr", &["Activity failed", "fulfil failed, as asked"]);
    browser.shows("#steps tr", &["refund compensation completed"]);
    browser.screenshot("workflow");
}

fn fits_a_narrow_window(browser: &Browser) {
    browser.resize(380, 800);
    for (view, last) in [
        ("overview", "#load figure"),
        ("supervision", "#failures"),
        ("architect", "#decisions li"),
        ("capacity", "#horizons"),
        ("workflows", "#workflows td"),
    ] {
        go_to(browser, view);
        browser.wait(last, |found| !found.is_empty());
        assert_eq!(browser.run("return document.documentElement.scrollWidth", ()), 380, "{view}");
        browser.screenshot(&format!("narrow-{view}"));
    }
    browser.resize(1440, 900);
}
