//! A node whose own thread is blocked says so.

use axum::{body::Body, http::Request};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;

use super::*;

#[tokio::test]
async fn both_probes_fail_while_the_thread_of_raft_is_blocked() {
    let scratch = TempDir::new().unwrap();
    let node = start(config(scratch.path().into())).await;
    let api = TowerToHyperService::new(crate::http::router(node.clone()));
    let until = async |path: &str, status: u16| {
        let request = || Request::get(path).header("host", "localhost").body(Body::empty());
        let answers = async {
            while api.call(request().unwrap()).await.unwrap().status() != status {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        let answered = tokio::time::timeout(Duration::from_secs(30), answers).await;
        assert!(answered.is_ok(), "{path} never gave {status}");
    };

    let (release, released) = std::sync::mpsc::channel::<()>();
    node.shards().raft_thread().unwrap().spawn(async move { released.recv() });
    until("/readyz", 503).await;
    until("/healthz", 503).await;
    drop(release);
    until("/healthz", 200).await;
    until("/readyz", 200).await;
    node.shutdown().await.unwrap();
}
