//! Who gets the places of the HTTP API.

use std::io;

use axum::{Router, body::Body, http::Request};
use futures_util::stream;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use tokio::task::unconstrained;

use super::*;

const PLACES: usize = 64;

struct Api(TowerToHyperService<Router>);

impl Api {
    fn new(node: &Node) -> Self {
        Self(TowerToHyperService::new(crate::http::router(node.clone())))
    }

    /// `line` is a method and a path.
    async fn status(&self, line: &str, body: impl Into<Body>) -> u16 {
        let (method, path) = line.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(path).body(body.into()).unwrap();
        self.0.call(request).await.unwrap().status().as_u16()
    }

    /// A call that keeps its tally busy for a minute.
    async fn hang(&self, key: impl std::fmt::Display) -> u16 {
        let body = r#"{"Sleep": {"secs": 60, "nanos": 0}}"#;
        self.status(&format!("POST /v1/entities/tally/{key}/misbehave"), body).await
    }
}

fn few_places(config: &mut Config) {
    config.http.requests_max = PLACES;
    config.http.body_memory_limit = 4 * 1024 * 1024;
}

/// Runs `then` while the calls of `crowd` are under way.
async fn beside<T>(crowd: impl Future, then: impl Future<Output = T>) -> T {
    let later = async {
        sleep(millis(100)).await;
        then.await
    };
    tokio::join!(biased; crowd, later).1
}

#[test]
fn healthy_shards_do_not_notice_the_calls_to_shards_without_a_majority() {
    let (mut cluster, is_healthy) = after_losing_two_nodes(1, few_places);
    for (method, bytes, success) in [("GET", 0, 200), ("PUT", 4 * LARGE, 204)] {
        let statuses = cluster.on(0, async move |node| {
            let api = Api::new(&node);
            let call = async |n| {
                api.status(&format!("{method} /v1/cache/key-{}", n % 100), text(bytes)).await
            };
            if bytes == 0 {
                paced(2000, millis(4), call).await
            } else {
                paced(200, millis(20), call).await
            }
        });
        let expected = |n: usize| if is_healthy[n % 100] { success } else { 503 };
        let wrong = statuses.iter().enumerate().filter(|(n, status)| **status != expected(*n));
        assert_eq!(Vec::from_iter(wrong.take(10)), [], "{method}");
    }
}

#[test]
fn the_callers_of_a_few_stuck_actors_leave_places_for_all_others() {
    let statuses = loaded(2, 1, few_places).on(0, async |node| {
        let api = Api::new(&node);
        let crowd = paced(6 * PLACES, Duration::ZERO, async |n| api.hang(n / (2 * PLACES)).await);
        beside(crowd, api.status("POST /v1/entities/tally/other/add", "1")).await
    });
    assert_eq!(statuses, 200);
}

#[test]
fn a_flood_of_one_type_leaves_places_for_other_types_for_results_and_for_operators() {
    let statuses = loaded(3, 1, few_places).on(0, async |node| {
        let api = Api::new(&node);
        let crowd = paced(2 * PLACES, Duration::ZERO, async |key| api.hang(key).await);
        let others = async {
            [
                api.status("POST /v1/entities/tally/other/add", "1").await,
                api.status("POST /v1/entities/page/1/write", "[1, []]").await,
                api.status("PUT /v1/cache/key", "value").await,
                api.status(&format!("POST /v1/activities/{}/complete", "0".repeat(64)), "1").await,
                api.status("GET /v1/workflows", "").await,
                api.status("DELETE /v1/queues/none/dead", "").await,
            ]
        };
        beside(crowd, others).await
    });
    assert_eq!(statuses, [503, 200, 204, 404, 200, 404]);
}

#[test]
fn a_flood_of_starts_leaves_places_for_the_signals_of_workflows_that_run() {
    let mut cluster = loaded(6, 1, few_places);
    cluster.on(0, async |node| node.workflow(GATE, "running").start(&()).await.unwrap());
    let (starts, signal) = cluster.on(0, async |node| {
        let api = Api::new(&node);
        // All arrive before any has committed.
        let start = async |id| api.status(&format!("POST /v1/workflows/gate/{id}"), "null").await;
        let starts = unconstrained(join_all((0..2 * PLACES).map(start)));
        let signal = api.status("POST /v1/workflows/gate/running/signals/open", "null");
        tokio::join!(biased; starts, signal)
    });
    assert_eq!((starts.contains(&503), signal), (true, 202));
}

#[test]
fn those_who_wait_for_one_workflow_leave_places_for_those_of_another() {
    let status = loaded(4, 1, few_places).on(0, async |node| {
        let api = Api::new(&node);
        for id in ["crowded", "other"] {
            node.workflow(GATE, id).start(&()).await.unwrap();
        }
        let wait = async |id| api.status(&format!("GET /v1/workflows/gate/{id}?wait=2s"), "").await;
        beside(paced(2 * PLACES, Duration::ZERO, async |_| wait("crowded").await), wait("other"))
            .await
    });
    assert_eq!(status, 200);
}

#[test]
fn a_request_without_a_place_is_refused_before_its_body_is_read() {
    let status = loaded(5, 1, few_places).on(0, async |node| {
        let api = Api::new(&node);
        let crowd = paced(2 * PLACES, Duration::ZERO, async |key| api.hang(key).await);
        let never = Body::from_stream(stream::pending::<io::Result<Vec<u8>>>());
        beside(crowd, api.status("POST /v1/entities/tally/other/add", never)).await
    });
    assert_eq!(status, 503);
}
