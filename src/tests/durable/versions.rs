//! Stored data under later, and earlier, code.

use std::{cell::Cell, rc::Rc};

use super::*;
use crate::{codec::BoxError, entity::Stored};

/// The account of a later release, which counts in cents. It cannot read a balance of 13.
#[derive(Default, Serialize, Deserialize)]
struct InCents {
    cents: i64,
}

impl State for InCents {
    const VERSION: u32 = 2;

    fn upgrade(old: Stored<'_>) -> Result<Self, BoxError> {
        match old.decode::<Account>()?.balance {
            13 => Err("an unlucky balance".into()),
            balance => Ok(Self { cents: balance * 100 }),
        }
    }
}

impl EventSourced for InCents {
    type Event = (String, i64);

    const EVENT_VERSION: u32 = 2;

    fn apply(&mut self, (_, cents): &Self::Event) {
        self.cents += cents;
    }

    fn upgrade_event(old: Stored<'_>) -> Result<Self::Event, BoxError> {
        Ok((format!("of version {}", old.version()), old.decode::<i64>()? * 100))
    }
}

#[derive(Debug, Message, Serialize, Deserialize)]
#[rtype(i64)]
struct AddCents(i64);

impl Decide<AddCents> for InCents {
    fn decide(&self, AddCents(cents): AddCents, effects: &mut Effects<Sourced<Self>>) -> i64 {
        effects.emit(("new".into(), cents));
        self.cents + cents
    }
}

#[test]
fn old_data_is_upgraded_and_what_cannot_be_read_fails_alone_and_stays_as_it_is() {
    let stage = Rc::new(Cell::new(0));
    let release = stage.clone();
    let mut cluster = Cluster::new(1, 1, move |mut config| {
        config.cluster.shards = 1;
        let node = Node::builder(config);
        match release.get() {
            0 => node.entity(accounts()),
            1 => node
                .entity(Sourced::<InCents>::named("account").command::<AddCents>("add"))
                .dropped("command:account/order")
                .dropped("command:account/history"),
            _ => node.dropped("entity:account"),
        }
    });
    for (key, amount) in [("lucky", 1), ("lucky", 2), ("unlucky", 13)] {
        cluster.order(0, key, Order::Add(amount));
    }

    stage.set(1);
    cluster.crash_and_restart_all(Duration::ZERO);
    let [unlucky, lucky] = ["unlucky", "lucky"].map(|key| {
        cluster
            .on(0, async move |node| node.sharded::<Sourced<InCents>>(key).ask(AddCents(5)).await)
    });
    assert_eq!(lucky.ok(), Some(305));
    assert_eq!(
        unlucky.unwrap_err().to_string(),
        "not delivered: cannot read account \"unlucky\": its state: an unlucky balance"
    );

    // Only a release that drops the type lets earlier code meet later data.
    stage.set(2);
    cluster.crash_and_restart_all(Duration::ZERO);
    cluster.run_for(Duration::from_secs(1));
    cluster.shutdown(0);
    stage.set(0);
    cluster.restart(0);
    cluster.settle();
    assert_eq!(cluster.history("unlucky"), [13]);
    let newer = cluster
        .on(0, async |node| account(&node, "lucky").ask(Order::Add(1)).await)
        .unwrap_err()
        .to_string();
    assert_eq!(cluster.on(0, async |node| node.entities::<Bank>().delete("lucky").await), Ok(true));
    assert_eq!((cluster.records(Table::Events), cluster.history("lucky")), (0, vec![]));
    assert!(newer.contains("account \"lucky\": its event 3: it has version 2"), "{newer}");
}
