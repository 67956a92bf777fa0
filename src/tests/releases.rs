//! Clusters whose nodes run different releases, and the application that they run.

mod actors;
mod records;
mod uses;

use std::{cell::RefCell, rc::Rc};

use super::*;
use crate::{
    Error,
    actor::{CallError, Reason},
    cluster::FormatStatus,
    codec::BoxError,
    entity::{Command, Durable, Effects, EntitySpec, State, Stored},
};

type Release = fn(Builder) -> Builder;

/// Version 2 of [`Number`]. If `KEEPS_OLD`, numbers below 1,000 are stored in the first form.
#[derive(Default, Serialize, Deserialize)]
struct Text<const KEEPS_OLD: bool>(String);

#[derive(Default, Serialize, Deserialize)]
struct Number(u64);

#[derive(Default, Serialize, Deserialize)]
struct Coupon(u64);

impl State for Number {}

impl State for Coupon {}

impl<const KEEPS_OLD: bool> State for Text<KEEPS_OLD> {
    const VERSION: u32 = 2;

    fn upgrade(old: Stored<'_>) -> Result<Self, BoxError> {
        Ok(Self(old.decode::<Number>()?.0.to_string()))
    }

    fn downgrade(&self) -> Option<(u32, impl Serialize)> {
        let number = self.0.parse().unwrap_or(0);
        (KEEPS_OLD && number < 1000).then_some((1, Number(number)))
    }
}

impl Command<Add> for Number {
    fn handle(&mut self, Add(number): Add, _: &mut Effects<Durable<Self>>) -> u64 {
        self.0 += number;
        self.0
    }
}

impl Command<Add> for Coupon {
    fn handle(&mut self, Add(number): Add, _: &mut Effects<Durable<Self>>) -> u64 {
        self.0 += number;
        self.0
    }
}

impl<const KEEPS_OLD: bool> Command<Add> for Text<KEEPS_OLD> {
    fn handle(&mut self, Add(number): Add, _: &mut Effects<Durable<Self>>) -> u64 {
        let sum = self.0.parse().unwrap_or(0) + number;
        self.0 = sum.to_string();
        sum
    }
}

fn adding<S: Command<Add>>(name: &str) -> EntitySpec<Durable<S>> {
    Durable::<S>::named(name).command::<Add>("add")
}

fn first(node: Builder) -> Builder {
    node.entity(adding::<Number>("number"))
}

fn with_coupons(node: Builder) -> Builder {
    first(node).entity(adding::<Coupon>("coupon"))
}

const KEYS: [&str; 16] =
    ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l", "m", "n", "o", "p"];

/// A cluster, and the release that each node has at its next start.
struct Fleet {
    cluster: Cluster,
    releases: Rc<RefCell<[Release; 8]>>,
}

impl std::ops::Deref for Fleet {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl std::ops::DerefMut for Fleet {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

impl Fleet {
    fn new(seed: u64, nodes: usize, release: Release) -> Self {
        let releases = Rc::new(RefCell::new([release; 8]));
        let installed = releases.clone();
        let cluster = Cluster::new(seed, nodes, move |mut config| {
            config.cluster.shards = 6;
            let release = installed.borrow()[number(&config.node.name)];
            release(Node::builder(config))
        });
        Self { cluster, releases }
    }

    fn install(&self, node: usize, release: Release) {
        self.releases.borrow_mut()[node] = release;
    }

    fn launch(&mut self, node: usize, release: Release) {
        self.install(node, release);
        self.restart(node);
    }

    fn roll(&mut self, nodes: impl IntoIterator<Item = usize>, release: Release) {
        for node in nodes {
            self.shutdown(node);
            self.launch(node, release);
            self.wait("it runs", |cluster| cluster.running().contains(&node));
            self.settle();
            self.run_for(millis(500));
        }
    }

    /// Moves the lead of the key's shard to `node`.
    fn led_by(&mut self, node: usize, key: &'static str) -> &'static str {
        self.pin(key, node);
        self.run_for(millis(200));
        self.settle();
        assert_eq!(self.leader_of(key), node);
        key
    }

    /// Calls by name, as HTTP does, so that it works on any release.
    fn call(
        &mut self,
        via: usize,
        to: (&'static str, &'static str),
        message: &'static str,
        number: u64,
    ) -> Result<u64, Reason> {
        self.on(via, async move |node| call(&node, to, message, number).await)
    }

    fn add_to(
        &mut self,
        via: usize,
        kind: &'static str,
        key: &'static str,
        number: u64,
    ) -> Result<u64, Reason> {
        self.call(via, (kind, key), "add", number)
    }

    fn format(&mut self, name: &str) -> Option<FormatStatus> {
        let via = self.running()[0];
        self.status(via).formats.into_iter().find(|it| it.name == name)
    }

    fn in_use(&mut self, name: &str) -> Option<u32> {
        self.format(name)?.in_use
    }

    #[track_caller]
    fn assert_refused(&mut self, node: usize, lacking: &str) {
        let Error::Refused(why) = self.failure(node) else { panic!("it was not refused") };
        assert!(
            why.contains(&format!("too old for the cluster, which has put to use {lacking};")),
            "{why}"
        );
    }
}

async fn call(node: &Node, to: (&str, &str), message: &str, number: u64) -> Result<u64, Reason> {
    use crate::{actor::Failure, remote::JsonError};
    match node.call_sharded(to, None, message, number.to_string().as_bytes()).await {
        Ok(reply) => Ok(serde_json::from_slice(&reply).unwrap()),
        Err(JsonError::Failed(Failure::NotDelivered(reason))) => Err(reason),
        Err(JsonError::Failed(Failure::OutcomeUnknown(_))) => Err(Reason::Timeout),
        Err(JsonError::NotFound(why) | JsonError::BadMessage(why)) => Err(Reason::Unknown(why)),
    }
}

fn lacked(what: &str, nodes: &str) -> Reason {
    Reason::AwaitsUpgrade(format!("{what} is not in use, as these nodes lack it: {nodes}"))
}
