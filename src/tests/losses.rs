//! Nothing is dropped silently: it is kept, or whoever would miss it is told.

#[cfg(feature = "http")]
mod advice;
mod hand_over;

use super::*;

#[test]
fn what_a_plain_addr_still_holds_at_its_actors_end_is_counted_as_dead_letters() {
    let (mut cluster, witness) = cluster(1, 1);
    let dead_letters = cluster.on(0, async move |node| {
        let spec = crate::actor::Spec::new("plain", move || Tally::new("k", &name(0), &witness));
        let addr = node.actors().adopt(spec).await.unwrap();
        addr.do_send(Misbehave::Sleep(secs(1)));
        (0..3).for_each(|n| addr.do_send(Add(n)));
        tokio::time::sleep(millis(100)).await;
        let address = node.actors().lookup::<Async<Tally>>("plain").unwrap();
        address.stop();
        address.watch().await;
        node.actors().status().dead_letters
    });
    assert_eq!(dead_letters, [("stopped".to_owned(), 3)].into());
}

#[cfg(feature = "http")]
impl Cluster {
    /// `line` is a method and a path.
    pub(super) fn request(
        &mut self,
        via: usize,
        line: &str,
        key: Option<&str>,
        body: &'static str,
    ) -> axum::http::Response<String> {
        use http_body_util::BodyExt;
        use hyper::service::Service;

        let (method, path) = line.split_once(' ').unwrap();
        let request = axum::http::Request::builder().method(method).uri(path);
        let request = key.into_iter().fold(request, |it, key| it.header("idempotency-key", key));
        let request = request.body(axum::body::Body::from(body)).unwrap();
        self.on(via, async move |node| {
            let api = hyper_util::service::TowerToHyperService::new(crate::http::router(node));
            let (head, body) = api.call(request).await.unwrap().into_parts();
            let body = body.collect().await.unwrap().to_bytes();
            axum::http::Response::from_parts(head, String::from_utf8(body.into()).unwrap())
        })
    }
}
