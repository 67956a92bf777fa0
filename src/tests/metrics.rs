//! What `/metrics` and `/v1/health` say of a cluster at work and in trouble.

use std::{collections::BTreeSet, ops::Range};

use axum::{Router, body::Body, http::Request};
use http_body_util::BodyExt;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};

use super::*;
use crate::{
    cluster::health::Health,
    jobs::{JobError, QueueSpec},
    pool::PoolSpec,
    routing::RouteSpec,
    workflow::Workflow,
};

const FLOW: Workflow<u64, u64> = Workflow::new("flow");

/// A cluster, and the API of its first node.
struct Site(Cluster, Router);

/// Values by series, without the common prefix.
type Scrape = BTreeMap<String, f64>;

async fn send(api: Router, line: String, body: &'static str) -> (u16, String) {
    let (method, path) = line.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(path).header("host", "localhost");
    let api = TowerToHyperService::new(api);
    let answer = api.call(request.body(Body::from(body)).unwrap()).await.unwrap();
    let status = answer.status().as_u16();
    let body = answer.into_body().collect().await.unwrap().to_bytes();
    (status, String::from_utf8_lossy(&body).into())
}

impl Site {
    fn new(nodes: usize) -> Self {
        let build = application(&Witness::default(), |_| {});
        let mut cluster = Cluster::new(1, nodes, move |config| {
            let flow = FLOW.runs(async |_, n| match n {
                0 => crate::sim::inject_panic(),
                _ => Ok(n),
            });
            build(config).queue(QueueSpec::<bool>::new("chores")).workflow(flow)
        });
        let api = cluster.on(0, async |node| crate::http::router(node));
        Self(cluster, api)
    }

    fn ask(&mut self, line: &str, body: &'static str) -> (u16, String) {
        let api = self.1.clone();
        let line = line.to_owned();
        self.0.on(0, async move |_| send(api, line, body).await)
    }

    fn scrape(&mut self) -> Scrape {
        let (_, text) = self.ask("GET /metrics", "");
        let samples = text.lines().filter_map(|it| it.strip_prefix("greenroom_")?.rsplit_once(' '));
        samples.map(|(series, value)| (series.into(), value.parse().unwrap())).collect()
    }

    #[track_caller]
    fn shows(&mut self, expected: &[(&str, f64)]) -> Scrape {
        let scrape = self.scrape();
        for &(series, value) in expected {
            assert_eq!(scrape.get(series), Some(&value), "{series} in {scrape:#?}");
        }
        scrape
    }

    fn health(&mut self, query: &str) -> Health {
        serde_json::from_str(&self.ask(&format!("GET /v1/health{query}"), "").1).unwrap()
    }

    fn hire(&mut self, numbers: Range<usize>) {
        self.0.on(0, async |node| {
            for n in numbers {
                let me = node.name().clone();
                let witness = Witness::default();
                let spec =
                    PoolSpec::new(format!("pool-{n}"), move || Tally::new("", &me, &witness));
                node.pools().spawn(spec.workers(1, 1)).await.unwrap();
            }
        });
    }
}

#[test]
fn no_key_name_path_or_method_adds_a_series() {
    let mut site = Site::new(1);
    let mut series_after = |numbers: Range<usize>| {
        let api = site.1.clone();
        site.0.on(0, async move |_| {
            let lines = numbers.flat_map(|n| {
                [
                    format!("PUT /v1/cache/mine{n}"),
                    format!("POST /v1/entities/tally/mine{n}/add"),
                    format!("POST /v1/entities/mine{n}/1/add"),
                    format!("POST /v1/pools/mine{n}/mine{n}"),
                    format!("POST /v1/workflows/flow/mine{n}"),
                    format!("GET /v1/workflows/mine{n}/1?wait={n}ms"),
                    format!("GET /v1/queues/mine{n}"),
                    format!("GET /mine{n}?mine={n}"),
                    format!("MINE{n} /v1/cluster"),
                ]
            });
            for line in lines {
                send(api.clone(), line, "1").await;
            }
        });
        site.scrape();
        site.scrape()
    };
    let few = series_after(0..1);
    let many = series_after(1..200);
    assert_eq!(BTreeSet::from_iter(few.keys()), BTreeSet::from_iter(many.keys()));
    assert!(many.keys().all(|series| !series.to_lowercase().contains("mine")));
    assert_eq!(many[r#"http_request_seconds_count{route="none",status="404"}"#], 200.0);
    assert_eq!(many[r#"activations{type="tally"}"#], 200.0);
    assert_eq!(many[r#"workflows_total{type="flow",event="completed"}"#], 200.0);
}

#[test]
fn an_applications_own_names_are_cut_off_and_counted() {
    let mut site = Site::new(1);
    site.hire(0..300);
    let scrape = site.shows(&[("omitted_series", 44.0 * 5.0)]);
    assert_eq!(scrape.keys().filter(|it| it.starts_with("pool_workers{")).count(), 256);
}

#[test]
fn queues_routers_workflows_and_restarts_are_counted() {
    let mut site = Site::new(1);
    site.hire(0..1);
    let _router = site.0.on(0, async |node| {
        let queue = node.queue::<bool>("chores").unwrap();
        for is_good in [true, true, false] {
            queue.enqueue(&is_good).await.unwrap();
        }
        queue.enqueue(&true).after(secs(3600)).await.unwrap();
        let work = async |is_good: bool, _| is_good.then_some(()).ok_or(JobError::fatal("no"));
        queue.work(work).await.unwrap();

        let router = node.routing().router(RouteSpec::<Async<Tally>>::new("pool-0")).await.unwrap();
        router.address().ask(Add(1)).await.unwrap();
        router.address().ask(Misbehave::Panic).await.unwrap_err();
        // Enough for one to be sampled.
        for n in 0..100 {
            tally(&node, "key").ask(Add(n)).await.unwrap();
        }
        for n in 0..3 {
            node.workflow(FLOW, &n.to_string()).start(&n).await.unwrap();
        }
        router
    });
    site.0.run_for(secs(2));
    let scrape = site.shows(&[
        (r#"queue_enqueued_jobs_total{kind="jobs",queue="chores"}"#, 4.0),
        (r#"queue_finished_jobs_total{kind="jobs",queue="chores"}"#, 2.0),
        (r#"queue_dead_jobs{kind="jobs",queue="chores"}"#, 1.0),
        (r#"queue_delayed_jobs{kind="jobs",queue="chores"}"#, 1.0),
        (r#"queue_answers{kind="activities",queue="default"}"#, 1.0),
        (r#"router_calls_total{pool="pool-0"}"#, 2.0),
        (r#"router_failed_calls_total{pool="pool-0"}"#, 1.0),
        (r#"router_healthy_targets{pool="pool-0"}"#, 1.0),
        (r#"workflows_total{type="flow",event="started"}"#, 3.0),
        (r#"workflows_total{type="flow",event="completed"}"#, 2.0),
        (r#"workflows_total{type="flow",event="blocked"}"#, 1.0),
        (r#"workflows_total{type="flow",event="failed"}"#, 0.0),
        ("actor_restarts_total", 1.0),
    ]);
    for series in ["raft_proposals_total", "raft_write_seconds_sum", "message_seconds_count"] {
        assert!(scrape[series] > 0.0, "{series}");
    }
    assert!(!site.ask("GET /metrics?queues=false", "").1.contains("greenroom_queue_"));
}

#[test]
fn the_loss_of_one_node_and_then_of_the_majority_shows_in_metrics_and_verdict() {
    let mut site = Site::new(3);
    site.0.run_for(secs(1));
    let whole =
        [("healthy", 1.0), ("members", 3.0), ("shards", 12.0), ("shards_under_replicated", 0.0)];
    let before = site.shows(&whole);
    let leads = site.0.leads(2);
    assert_eq!(site.health("").verdict.to_string(), "healthy");

    site.0.crash(2);
    site.0.run_for(secs(3));
    let after = site.shows(&[
        ("healthy", 0.0),
        ("suspected_nodes", 1.0),
        ("missing_members", 1.0),
        ("shards_leaderless", 0.0),
        ("shards_under_replicated", 12.0),
    ]);
    assert!(after["raft_elections_total"] >= before["raft_elections_total"] + leads as f64);
    let health = site.health("");
    assert_eq!(health.verdict.to_string(), "degraded");
    assert_eq!(health.reasons, ["12 of 12 shards are short of replicas", "node c is suspect"]);

    site.0.crash(1);
    site.0.run_for(secs(3));
    site.shows(&[
        ("shards_leaderless", 12.0),
        ("roster_has_leader", 0.0),
        ("ready", 0.0),
        (r#"queue_answers{kind="jobs",queue="chores"}"#, 0.0),
    ]);
    let health = site.health("?probe=true");
    assert_eq!(health.verdict.to_string(), "unavailable");
    assert_eq!(health.reasons[0], "12 of 12 shards have no leader");
    assert!(health.reasons[2].starts_with("node a is not ready: it is in touch with 1 of 3"));
    assert_eq!((health.traffic.probed, health.traffic.errors), (true, 12));
}

#[test]
fn a_missing_link_and_blocked_schedulers_are_reasons_too() {
    let mut site = Site::new(3);
    site.0.cut(1, 2);
    site.0.run_for(secs(4));
    let reasons = site.health("").reasons;
    assert!(reasons.iter().any(|it| it.contains("no connection to each other")), "{reasons:?}");
    site.0.heal();
    site.0.settle();

    site.0.on(1, async |node| {
        for index in 0..node.actors().status().schedulers.len() {
            let spec = crate::actor::Spec::unnamed(|| Async::new(Hog)).scheduler(index);
            node.actors().spawn(spec).await.unwrap().tell(Add(30)).await.unwrap();
        }
    });
    site.0.run_for(secs(4));
    let reasons = site.health("").reasons;
    assert!(reasons[0].starts_with("node b has had every scheduler blocked"), "{reasons:?}");
}

/// Blocks its scheduler for so many seconds.
struct Hog;

impl AsyncActor for Hog {}

impl AsyncHandler<Add> for Hog {
    async fn handle(&mut self, Add(seconds): Add, _: &mut Ctx<Self>) -> u64 {
        crate::sim::spend(secs(seconds));
        0
    }
}

#[test]
fn traffic_is_the_whole_clusters_recent_work_with_what_clients_gave_up() {
    let mut site = Site::new(2);
    site.0.on(1, async |node| {
        let api = crate::http::router(node);
        let line = "POST /v1/entities/tally/1/misbehave";
        let slow = r#"{"Sleep": {"secs": 2, "nanos": 0}}"#;
        let given_up = tokio::time::timeout(secs(1), send(api, line.into(), slow)).await;
        assert!(given_up.is_err());
    });
    site.0.run_for(secs(10));
    for line in ["GET /v1/cache/absent", "GET /readyz", "GET /v1/workflows/flow/1?wait=1s"] {
        site.ask(line, "");
    }
    let long = site.health("?probe=true").traffic;
    let short = site.health("?window=5s").traffic;
    assert_eq!((long.probed, long.requests, long.errors), (false, 2, 1));
    assert_eq!((short.requests, short.errors), (1, 0));
    assert!((1000.0..1200.0).contains(&long.p99_ms.unwrap()) && short.p99_ms < Some(100.0));

    site.0.run_for(secs(5));
    let probed = site.health("?window=2s&probe=true").traffic;
    assert_eq!((probed.probed, probed.requests, probed.errors), (true, 12, 0));
    assert_eq!(site.health("?window=2s").traffic.p99_ms, None, "a probe is no request");
    for window in ["0s", "11m", "60"] {
        let (status, problem) = site.ask(&format!("GET /v1/health?window={window}"), "");
        let problem: Value = serde_json::from_str(&problem).unwrap();
        assert_eq!((status, &problem["code"]), (400, &json!("bad_query")));
    }
}
