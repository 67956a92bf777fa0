//! A node without a token, inside an application that mounts its routes under a prefix.

use std::f64::consts::TAU;

use actix::{Actor, Context, Handler, Message};
use greenroom::{
    Config, Node,
    actor::{Spec, Strategy, SupervisorSpec},
    architect::Mode,
    capacity::Plan,
    demo, http,
};
use serde_json::json;
use tokio::{net::TcpListener, runtime::Runtime};

use crate::{
    MARKUP, assert_clean, assert_is_text,
    browser::Browser,
    go_to,
    harness::{Client, PATIENCE},
    load::Load,
};

const PREFIX: &str = "/ops/actors";

struct Fragile;

impl Actor for Fragile {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype("()")]
struct Break;

impl Handler<Break> for Fragile {
    type Result = ();

    fn handle(&mut self, _: Break, _: &mut Context<Self>) {
        panic!("{MARKUP}");
    }
}

#[test]
fn it_works_under_a_prefix_and_shows_an_applications_names_as_text() {
    let (runtime, folder) = (Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let (node, address) = runtime.block_on(async {
        let mut config = Config::default();
        config.node.data_dir = folder.path().into();
        config.node.listen.set_port(0);
        config.node.zone = Some(MARKUP.into());
        config.cluster.shards = 1;
        config.architect.mode = Mode::Recommend;
        let node = demo::describe(Node::builder(config)).start().await.unwrap();
        node.ready(PATIENCE).await.unwrap();
        let branch = SupervisorSpec::new("checkout").strategy(Strategy::RestForOne);
        let branch = node.actors().supervise(branch).unwrap();
        let fragile = branch.spawn(Spec::new(MARKUP, || Fragile)).await.unwrap();
        fragile.tell(Break).await.unwrap();
        for _ in 0..1000 {
            branch.spawn(Spec::unnamed(|| Fragile)).await.unwrap();
        }
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let router = axum::Router::new().nest(PREFIX, http::router(node.clone()));
        let server = http::Server::from_listener(listener).unwrap();
        tokio::spawn(server.serve(router, std::future::pending()));
        (node, address)
    });
    let (browser, base) = (Browser::start(), format!("http://{address}{PREFIX}"));
    browser.open(&base);
    assert_is_text(&browser, "#nodes small");
    browser.click("#theme");
    browser.click("#theme");
    let background = browser.run("return getComputedStyle(document.body).backgroundColor", ());
    assert_eq!(background, "rgb(16, 20, 18)");
    browser.screenshot("dark-overview");

    go_to(&browser, "supervision");
    browser.shows("#tree tr", &["checkout supervisor · rest for one · 1,001 children", "1 below"]);
    browser.shows("#tree tr", &["and 977 more"]);
    assert_is_text(&browser, "#tree .branch");
    assert_is_text(&browser, "#tree .prose");
    assert_is_text(&browser, "#failures .prose");
    browser.screenshot("dark-supervision");

    go_to(&browser, "architect");
    browser.shows("#decisions", &["No decisions yet"]);
    let load = Load::start(PREFIX, || Client::connect(address));
    browser.shows("#decisions ol > li", &["Add workers jobs recommended", "Approve"]);
    browser.screenshot("dark-architect");
    browser.click("#decisions button");
    browser.wait(".tiles dd", |_| {
        node.pools().status().iter().any(|it| it.name == "jobs" && it.workers > 2)
    });
    drop(load);

    sees_a_forecast(&browser);
    assert_clean(&browser, &base, &[]);
    runtime.block_on(node.shutdown()).unwrap();
}

/// A node needs three weeks for its first forecast. So the page is given, in place of the node's
/// answers, those of the same planner for a load that grows towards its limit.
fn sees_a_forecast(browser: &Browser) {
    let rows = (0..60 * 24).map(|hour| {
        let time = jiff::Timestamp::from_second(1_767_225_600 + hour * 3600).unwrap();
        let noise = fastrand::Rng::with_seed(hour as u64).f64() / 5.0;
        let wave = 1.5 + (hour as f64 / 24.0 * TAU).sin() + noise;
        format!("{time},{:.0}\n", (1000 + hour) as f64 * wave)
    });
    let csv = format!("time,load\n{}", rows.collect::<String>());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &csv).unwrap();
    let mut planner = std::process::Command::new(env!("CARGO_BIN_EXE_greenroom"));
    planner.args(["plan", "--json", "--nodes", "3", "--node-load", "2500", "--csv"]);
    let output = planner.arg(file.path()).output().unwrap();
    let plan: Plan = serde_json::from_slice(&output.stdout).expect("the planner prints a plan");
    let script = "const [[plan, history], real] = [arguments[0], fetch];
        window.fetch = async (url, options) => url.pathname.endsWith('/plan') ? Response.json(plan)
            : url.pathname.endsWith('/plan/history') ? new Response(history) : real(url, options)";
    browser.run(script, json!([plan, csv]));
    go_to(browser, "capacity");
    browser.shows(".tiles div", &["Runs out first Messages a second"]);
    let peak = plan.horizons[0].peaks["load"].expected.round() as u64;
    browser.shows("#horizons tr", &["1 week", &format!("{},{:03}", peak / 1000, peak % 1000)]);
    browser.wait("#forecast :is(.line, .interval)", |paths| paths.len() == 3);
    browser.screenshot("dark-capacity");
}
