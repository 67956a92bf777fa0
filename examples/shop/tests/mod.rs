mod postgres;

use std::{net::SocketAddr, path::Path, time::Duration};

use greenroom::{Config, Node};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use self::postgres::Postgres;

/// Longer than any loaded machine stalls.
const PATIENCE: Duration = Duration::from_secs(60);

struct Service {
    node: Node,
    address: SocketAddr,
}

impl Service {
    async fn start(folder: &Path, postgres: &Postgres) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (mut config, address) = (Config::default(), listener.local_addr().unwrap());
        config.node.data_dir = folder.into();
        config.node.listen.set_port(0);
        config.http.listen = address;
        config.cluster.shards = 4;
        config.actors.ask_timeout = PATIENCE;
        let (node, app) = super::start(config, &postgres.url).await.unwrap();
        tokio::spawn(axum::serve(listener, app).into_future());
        node.ready(PATIENCE).await.unwrap();
        Self { node, address }
    }

    /// The status and the body of the answer, as one line.
    async fn send(&self, method_and_path: &str, key: &str, body: &str) -> String {
        let (host, length) = (self.address, body.len());
        let request = format!(
            "{method_and_path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\
             Idempotency-Key: {key}\r\nContent-Length: {length}\r\n\r\n{body}"
        );
        let (mut stream, mut answer) = (TcpStream::connect(host).await.unwrap(), String::new());
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.read_to_string(&mut answer).await.unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        format!("{} {body}", head.split(' ').nth(1).unwrap())
    }

    async fn get(&self, path: &str) -> String {
        self.send(&format!("GET {path}"), "none", "").await
    }
}

#[tokio::test]
async fn a_cart_counts_a_repeated_request_once_and_outlives_a_restart() {
    let (folder, postgres) = (tempfile::tempdir().unwrap(), Postgres::start().await);
    let shop = Service::start(folder.path(), &postgres).await;
    assert_eq!(shop.send("POST /carts/mine/tea", "1", "").await, "200 1");
    assert_eq!(shop.send("POST /carts/mine/tea", "1", "").await, "200 1");
    assert_eq!(shop.send("POST /carts/mine/tea", "2", "").await, "200 2");
    assert!(shop.send("POST /carts/mine/jam", "2", "").await.starts_with("422 "));
    assert_eq!(
        shop.send("POST /carts/mine/gin", "3", "").await,
        r#"404 there is no product "gin""#
    );
    shop.node.abort().await.unwrap();

    let shop = Service::start(folder.path(), &postgres).await;
    assert_eq!(shop.get("/carts/mine").await, r#"200 {"cents":840,"items":{"tea":2}}"#);
    shop.node.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_nodes_api_answers_under_the_prefix_and_nowhere_else() {
    let (folder, postgres) = (tempfile::tempdir().unwrap(), Postgres::start().await);
    let shop = Service::start(folder.path(), &postgres).await;
    assert!(shop.get("/greenroom/v1/pools").await.starts_with("200 ["));
    assert!(shop.get("/greenroom/metrics").await.contains("greenroom_mailbox_depth"));
    assert!(shop.get("/greenroom/nothing").await.contains(r#""code":"no_route""#));
    assert_eq!(shop.get("/v1/pools").await, "404 ");
    shop.node.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_connection_that_an_actor_opened_serves_the_host_and_outlives_the_schedulers() {
    let (folder, postgres) = (tempfile::tempdir().unwrap(), Postgres::start().await);
    let shop = Service::start(folder.path(), &postgres).await;
    // This way in asks for no price, so the pool's first caller is a cashier, on a scheduler.
    let add = "POST /greenroom/v1/entities/cart/mine/add";
    assert_eq!(shop.send(add, "1", r#"{"sku":"jam"}"#).await, "200 1");
    assert!(postgres.queries().is_empty());
    assert_eq!(shop.get("/carts/mine").await, r#"200 {"cents":315,"items":{"jam":1}}"#);

    assert_eq!(shop.get("/products/tea").await, "200 420");
    assert_eq!(shop.node.resources().status()[0].checkouts, 2);

    shop.node.shutdown().await.unwrap();
    assert_eq!(shop.get("/products/jam").await, "200 315");
    let queries = postgres.queries();
    assert_eq!(queries, [queries[0]; 3], "all came on one connection");
    assert!(shop.get("/carts/mine").await.starts_with("503 "));
}
