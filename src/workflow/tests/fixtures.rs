//! Exported histories, against `tests/fixtures/histories-*`.

use std::fs;

use actix::Message;
use serde::{Deserialize, Serialize};

use super::*;
use crate::{
    codec::fixtures,
    entity::{self, Durable, Effects, State},
};

#[derive(Default, Serialize, Deserialize)]
struct Till(u64);

impl State for Till {}

#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Pay(u64);

impl entity::Command<Pay> for Till {
    fn handle(&mut self, Pay(amount): Pay, _: &mut Effects<Durable<Self>>) -> u64 {
        self.0 += amount;
        self.0
    }
}

async fn cancelled(ctx: Context, _: u64) -> Ended {
    let id = ctx.uuid();
    let is_patched = ctx.patched("change");
    let number = ctx.timeout(MINUTE, ctx.signal(GO)).await?.unwrap_or_default();
    ctx.sleep(MINUTE).await?;
    let child = ctx.child(FLOW, &id, &number).await?;
    ctx.start(FLOW, &child, &ctx.random())?;
    ctx.send_signal(FLOW, &child, GO, &u64::from(is_patched))?;
    ctx.saga(async |saga| {
        saga.step(DOUBLE, UNDO, &number).await?;
        ctx.wait_until(|| false).await.map(|()| child)
    })
    .await
}

async fn completed(ctx: Context, _: u64) -> Ended {
    let refusal = ctx.child(FLOW, "child", &0).await.unwrap_err();
    Ok(format!("{refusal}, {}", ctx.call::<Durable<Till>, _>("till", Pay(3)).await?))
}

async fn failed(ctx: Context, _: u64) -> Ended {
    ctx.saga(async |saga| Ok(saga.step(DOUBLE.attempts(2), UNDO, &1).await?.to_string())).await
}

async fn continued(ctx: Context, number: u64) -> Ended {
    ctx.continue_as_new(FLOW, &(number + 1)).await
}

async fn terminated(ctx: Context, _: u64) -> Ended {
    Ok(ctx.signal(GO).await?.to_string())
}

/// By name: the code, and the history that it has in this release.
fn stories() -> [(&'static str, WorkflowSpec, History); 5] {
    let first = Rehearsal::new(FLOW, cancelled).child(FLOW, |number| Ok(format!("child {number}")));
    let mut first = first.activity(DOUBLE, |_| Ok(0)).activity(UNDO, |_| Ok(())).start(&0);
    first.signal(GO, &7);
    first.advance(MINUTE);
    first.cancel();

    let second = Rehearsal::new(FLOW, completed).child(FLOW, |_| Err(WorkflowError::new("no")));
    let second = second.entity(|_, Pay(amount)| amount).start(&0);

    let third = Rehearsal::new(FLOW, failed).activity(UNDO, |_| Err(ActivityError::fatal("stuck")));
    let mut third = third.activity(DOUBLE, |_| Err(ActivityError::retryable("down"))).start(&0);
    assert_eq!(third.finish().unwrap_err().message(), "down");

    // A rehearsal has no operator, who retries or terminates, and shows no run that has continued.
    let mut retried = third.history();
    let mut ended = rehearse(terminated).history();
    let stuck = retried.0.iter().rfind(|it| it.kind == EventKind::ActivityFailed).unwrap().clone();
    retried.0.push(Event { is_retry: true, ..stuck });
    let error = Some(WorkflowError::of(ErrorKind::Terminated, "it was terminated"));
    ended.0.push(Event { error, ..Event::new(EventKind::Terminated, 0, "") });
    let (_, start, commands) = begin(&FLOW.runs(continued));
    let run = [start].into_iter().chain(commands.unwrap().into_iter().map(|it| it.event));
    [
        ("cancelled", FLOW.runs(cancelled), first.history()),
        ("completed", FLOW.runs(completed), second.history()),
        ("failed", FLOW.runs(failed), retried),
        ("continued", FLOW.runs(continued), History(run.collect())),
        ("terminated", FLOW.runs(terminated), ended),
    ]
}

#[test]
fn every_fixture_replays_and_the_newest_has_every_kind_of_event_as_this_release_writes_it() {
    let mut unseen = fixtures::variants::<EventKind>();
    for (name, spec, history) in stories() {
        let file = format!("{name}.json");
        if let Some(folder) = fixtures::wanted("histories") {
            let lines = history.to_json().replace(r#",{"event""#, ",\n{\"event\"");
            fixtures::create(&folder.join(&file), lines + "\n");
        }
        let texts = fixtures::all("histories").into_iter().map(|it| fs::read(it.join(&file)));
        let read = |text| History::from_json(&String::from_utf8(text).unwrap()).unwrap();
        let kept: Vec<_> = texts.flatten().map(read).collect();
        kept.iter().for_each(|old| assert_eq!(spec.replay(old), Ok(()), "{name}"));
        assert_eq!(kept.last(), Some(&history), "{name}");
        unseen.retain(|kind| history.0.iter().all(|event| event.kind != *kind));
    }
    assert_eq!(unseen, []);
}

#[test]
fn a_history_of_a_later_format_is_refused_and_so_is_other_text() {
    let text = rehearse(terminated).history().to_json();
    let later = History::from_json(&text.replace(r#""format":2"#, r#""format":3"#));
    assert!(later.unwrap_err().to_string().contains("has format 3"));
    assert!(History::from_json("[]").is_err() && History::from_json("{").is_err());
}
