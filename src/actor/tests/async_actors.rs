use tokio::time::Instant;

use super::*;
use crate::actor::{Async, AsyncActor, AsyncHandler, Ctx, Exit, Timer};

struct Account {
    log: Log,
    /// Not `Send`.
    balance: std::rc::Rc<u64>,
    ticking: Option<Timer>,
}

async fn account(actors: &Actors, log: &Log) -> Address<Async<Account>> {
    let log = log.clone();
    let factory =
        move || Async::new(Account { log: log.clone(), balance: 0.into(), ticking: None });
    actors.spawn(Spec::new("account", factory)).await.unwrap()
}

impl AsyncActor for Account {
    async fn started(&mut self, _: &mut Ctx<Self>) {
        sleep(millis(100)).await;
        self.log.push("started");
    }

    async fn stopped(&mut self, _: &mut Ctx<Self>) {
        sleep(millis(100)).await;
        self.log.push(format!("stopped at {}", self.balance));
    }
}

/// Reads, waits and writes, so an interleaving would lose an update.
impl AsyncHandler<Add> for Account {
    async fn handle(&mut self, Add(amount): Add, _: &mut Ctx<Self>) -> u64 {
        let before = *self.balance;
        sleep(millis(10)).await;
        self.balance = (before + amount).into();
        assert_ne!(amount, 13);
        *self.balance
    }
}

#[derive(Message)]
#[rtype("()")]
enum Command {
    Tick,
    StopTicking,
    AddByMail,
    Stop,
}

impl AsyncHandler<Command> for Account {
    async fn handle(&mut self, command: Command, ctx: &mut Ctx<Self>) {
        match command {
            Command::Tick => {
                self.ticking = Some(ctx.every(secs(1), || Add(1)));
                ctx.after(secs(1), Add(100));
                ctx.after(secs(1), Add(1000)).cancel();
            }
            Command::StopTicking => self.ticking.take().unwrap().cancel(),
            Command::AddByMail => ctx.address().tell(Add(5)).await.unwrap(),
            Command::Stop => ctx.stop(),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn async_handlers_and_timers_never_interleave() {
    simulate(async |actors| {
        let account = account(&actors, &Log::default()).await;
        account.ask(Command::Tick).await.unwrap();
        (0..250).for_each(|_| account.try_tell(Add(2)).unwrap());
        sleep(millis(3500)).await;
        account.ask(Command::StopTicking).await.unwrap();
        sleep(secs(5)).await;
        account.ask(Command::AddByMail).await.unwrap();
        assert_eq!(account.ask(Add(0)).await, Ok(500 + 3 + 100 + 5));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn spawn_and_watch_wait_for_the_async_hooks() {
    simulate(async |actors| {
        let log = Log::default();
        let began = Instant::now();
        let account = account(&actors, &log).await;
        assert_eq!((log.take(), began.elapsed()), (vec!["started".to_owned()], millis(100)));
        account.try_tell(Add(1)).unwrap();
        account.try_tell(Command::Stop).unwrap();
        account.try_tell(Add(2)).unwrap();
        assert_eq!(account.watch().await, Exit::Normal);
        assert_eq!(log.take(), ["stopped at 1"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_panic_after_an_await_skips_the_stop_hook_and_ends_the_timers() {
    simulate(async |actors| {
        let log = Log::default();
        let account = account(&actors, &log).await;
        account.ask(Command::Tick).await.unwrap();
        let error = account.ask(Add(13)).await.unwrap_err();
        assert_eq!(error.to_string(), "outcome unknown: the actor panicked");
        sleep(secs(5)).await;
        assert_eq!(account.ask(Add(1)).await, Ok(1));
        assert_eq!(log.take(), ["started", "started"]);
    })
    .await;
}
