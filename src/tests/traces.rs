//! Trace context across actors and nodes.

use std::fmt::Debug;

use futures_util::future::join_all;
use tracing::{
    Event, Metadata, Subscriber,
    field::Field,
    span::{Attributes, Id, Record},
};

use super::*;
use crate::{actor::Spec, trace::TraceContext};

type Fields = BTreeMap<&'static str, String>;

/// Keeps the fields of every span.
#[derive(Clone, Default)]
struct Spans(Arc<Mutex<Vec<Fields>>>);

impl Subscriber for Spans {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_span() && metadata.fields().field("trace_id").is_some()
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        self.0.lock().push(Fields::new());
        let id = Id::from_u64(self.0.lock().len() as u64);
        self.record(&id, &Record::new(span.values()));
        id
    }

    fn record(&self, span: &Id, values: &Record<'_>) {
        let fields = &mut self.0.lock()[span.into_u64() as usize - 1];
        values.record(&mut |field: &Field, value: &dyn Debug| {
            fields.insert(field.name(), format!("{value:?}"));
        });
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn event(&self, _: &Event<'_>) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

struct Hop;

/// Waits, asks the next of the hops, and replies with the contexts that each has seen.
#[derive(Message, Serialize, Deserialize)]
#[rtype("Vec<Option<TraceContext>>")]
struct Pass(Vec<Address<Async<Hop>>>);

impl AsyncActor for Hop {}

impl AsyncHandler<Pass> for Hop {
    async fn handle(
        &mut self,
        Pass(mut rest): Pass,
        _: &mut Ctx<Self>,
    ) -> Vec<Option<TraceContext>> {
        tokio::time::sleep(millis(2)).await;
        let later = match rest.pop() {
            Some(next) => next.ask(Pass(rest)).await.unwrap(),
            None => Vec::new(),
        };
        [TraceContext::current()].into_iter().chain(later).collect()
    }
}

fn hops() -> Cluster {
    let mut cluster = Cluster::new(1, 3, |mut config: Config| {
        config.cluster.shards = 4;
        let protocol = Protocol::new("hop").message::<Pass>("pass");
        Node::builder(config).sharded(ShardedSpec::new(protocol, |_| Async::new(Hop)))
    });
    for node in 0..3 {
        cluster.on(node, async |node| {
            node.actors().spawn(Spec::new("hop", || Async::new(Hop))).await.unwrap();
        });
    }
    cluster
}

async fn tour(node: &Node) -> Vec<Option<TraceContext>> {
    let rest = vec![node.remote(&name(2), "hop"), node.sharded("k"), node.remote(&name(1), "hop")];
    node.actors().lookup::<Async<Hop>>("hop").unwrap().ask(Pass(rest)).await.unwrap()
}

fn context(trace: u128) -> TraceContext {
    format!("00-{trace:032x}-00000000000000cd-01").parse().unwrap()
}

#[test]
fn spans_follow_a_message_through_local_remote_and_sharded_actors() {
    let spans = Spans::default();
    // With only one subscriber in the process, tracing lets whichever thread first reaches a span
    // decide for good whether anyone listens to it.
    let _second = tracing::Dispatch::new(Spans::default());
    let _listening = tracing::subscriber::set_default(spans.clone());
    let traced = async |node: Node| context(7).with_state("a=1").scope(tour(&node)).await;
    let seen: Vec<_> = hops().on(0, traced).into_iter().flatten().collect();

    let spans = spans.0.lock();
    let mut parent = 0xcd;
    assert_eq!((seen.len(), spans.len()), (4, 4));
    for (context, span) in seen.iter().zip(&*spans) {
        assert_eq!((context.trace_id(), context.state()), (7, Some("a=1")));
        assert_eq!(span["trace_id"], format!("{:032x}", 7));
        assert_eq!(span["span_id"], format!("{:016x}", context.span_id()));
        assert_eq!(span["parent_id"], format!("{parent:016x}"));
        assert!(span["actor"].contains("hop") && span["message_type"].contains("Pass"));
        assert_ne!(std::mem::replace(&mut parent, context.span_id()), parent);
    }
}

#[test]
fn messages_that_share_actors_and_links_keep_their_own_trace_or_none() {
    let seen = hops().on(0, async |node| {
        let tours = (0..40).map(async |number| match number % 2 {
            0 => tour(&node).await,
            _ => context(number).scope(tour(&node)).await,
        });
        join_all(tours).await
    });
    for (number, hops) in (0..).zip(seen) {
        let traces: Vec<_> =
            hops.iter().map(|it| it.as_ref().map(TraceContext::trace_id)).collect();
        assert_eq!(traces, [(number % 2 == 1).then_some(number); 4]);
    }
}

#[cfg(feature = "http")]
#[test]
fn a_request_continues_the_trace_of_its_headers_unless_they_are_malformed() {
    use axum::{body::Body, http::Request};
    use http_body_util::BodyExt;
    use hyper::service::Service;

    let mut cluster = hops();
    let mut seen = |parent: String| {
        let request = Request::post("/v1/entities/hop/k/pass").header("traceparent", parent);
        let request = request.header("tracestate", "a=1").header("tracestate", "b=2");
        cluster.on(0, async move |node| {
            let api = hyper_util::service::TowerToHyperService::new(crate::http::router(node));
            let answer = api.call(request.body(Body::from("[]")).unwrap()).await.unwrap();
            let body = answer.into_body().collect().await.unwrap().to_bytes();
            serde_json::from_slice::<[Option<TraceContext>; 1]>(&body).unwrap()
        })
    };
    let [traced] = seen(context(7).to_string());
    let traced = traced.unwrap();
    assert_eq!((traced.trace_id(), traced.state()), (7, Some("a=1,b=2")));
    assert_eq!(seen("00-7-cd-01".into()), [None]);
}
