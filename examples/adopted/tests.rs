use actix::Actor;
use actix_web::{App, http::Method, test};
use greenroom::actor::{Actors, Config};

use super::{
    actors::{Ledger, Splitter},
    routes::{self, Addresses},
};

const REQUESTS: [(Method, &str); 5] = [
    (Method::POST, "/split/900/4"),
    (Method::GET, "/bills"),
    (Method::POST, "/split/900/0"),
    (Method::POST, "/split/100/3"),
    (Method::GET, "/bills"),
];

const FAILED: &str = "500 Mailbox has closed";

/// The status and the body of each answer.
async fn answers(addresses: Addresses) -> Vec<String> {
    let app = App::new().configure(|it| routes::configure(it, addresses));
    let (app, mut answers) = (test::init_service(app).await, Vec::new());
    for (method, path) in REQUESTS {
        let request = test::TestRequest::with_uri(path).method(method);
        let response = request.send_request(&app).await;
        let (status, body) = (response.status().as_u16(), test::read_body(response).await);
        answers.push(format!("{status} {}", String::from_utf8_lossy(&body)));
    }
    answers
}

#[actix::test]
async fn on_plain_actix_a_panic_ends_the_actor_for_good() {
    let ledger = Ledger::default().start();
    let splitter = Splitter { ledger: ledger.clone().recipient() }.start();
    let answers = answers(Addresses { ledger, splitter }).await;
    assert_eq!(answers, ["200 225", "200 1", FAILED, FAILED, "200 1"]);
}

#[actix::test]
async fn once_adopted_it_costs_only_the_request_that_caused_it() {
    let actors = Actors::start(Config::default()).unwrap();
    let addresses = super::start(&actors).await.unwrap();
    assert_eq!(answers(addresses.clone()).await, ["200 225", "200 1", FAILED, "200 34", "200 2"]);

    actors.shutdown().await;
    assert_eq!(answers(addresses).await, [FAILED; 5]);
}

#[actix::test]
async fn the_actors_and_the_routes_know_nothing_of_their_host() {
    for source in [include_str!("actors.rs"), include_str!("routes.rs")] {
        assert!(!source.to_lowercase().contains("greenroom"));
    }
}
