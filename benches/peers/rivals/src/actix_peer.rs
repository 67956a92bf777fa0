//! actix, with no supervisor.

use std::time::Instant;

use actix::{Actor, Addr, Context, Handler, Message, System};
use tokio::sync::oneshot;

use crate::{local::Counter, work::nanos_each};

#[derive(Clone)]
pub struct Actix(Addr<Sum>);

struct Sum(u64);

impl Actor for Sum {
    type Context = Context<Self>;
}

struct Add(u64);

impl Message for Add {
    type Result = u64;
}

impl Handler<Add> for Sum {
    type Result = u64;

    fn handle(&mut self, Add(number): Add, _: &mut Context<Self>) -> u64 {
        self.0 += number;
        self.0
    }
}

impl Counter for Actix {
    fn run<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
        System::new().block_on(async { actix::spawn(work).await.unwrap() })
    }

    async fn spawn() -> Self {
        Self(Sum(0).start())
    }

    fn tell(&self, number: u64) {
        self.0.do_send(Add(number));
    }

    async fn ask(&self, number: u64) -> u64 {
        self.0.send(Add(number)).await.unwrap()
    }

    fn ring(hops: u64, size: u64) -> f64 {
        Self::run(async move {
            let links: Vec<_> =
                (0..size).map(|number| Link { number, next: None }.start()).collect();
            for at in 0..links.len() {
                links[at].send(Connect(links[(at + 1) % links.len()].clone())).await.unwrap();
            }
            let ((done, sum), began) = (oneshot::channel(), Instant::now());
            links[0].do_send(Token { hops_left: hops, sum: 0, done });
            assert_eq!(sum.await.unwrap(), hops / size * (0..size).sum::<u64>());
            nanos_each(began, hops)
        })
    }
}

/// Passes a token on, adding its own number, until no hops are left.
struct Link {
    number: u64,
    next: Option<Addr<Link>>,
}

impl Actor for Link {
    type Context = Context<Self>;
}

struct Connect(Addr<Link>);

impl Message for Connect {
    type Result = ();
}

impl Handler<Connect> for Link {
    type Result = ();

    fn handle(&mut self, Connect(next): Connect, _: &mut Context<Self>) {
        self.next = Some(next);
    }
}

struct Token {
    hops_left: u64,
    sum: u64,
    done: oneshot::Sender<u64>,
}

impl Message for Token {
    type Result = ();
}

impl Handler<Token> for Link {
    type Result = ();

    fn handle(&mut self, Token { hops_left, sum, done }: Token, _: &mut Context<Self>) {
        let sum = sum + self.number;
        let next = self.next.as_ref().unwrap();
        match hops_left - 1 {
            0 => done.send(sum).unwrap(),
            hops_left => next.do_send(Token { hops_left, sum, done }),
        }
    }
}
