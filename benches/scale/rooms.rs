//! The game on three nodes, called over HTTP at a steady rate: at rest, and while a fourth joins.

use std::{
    cell::{Cell, RefCell},
    net::Ipv4Addr,
    sync::{Arc, Weak},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::Semaphore,
};

use crate::{
    rig::{Calls, ClusterSpec, Process, Rig, load::open},
    shared::{Figure, Options, number},
};

/// To each node. Together they stay below the usual limit of 1,024 open files.
const CONNECTIONS: usize = 256;

/// A node that stalls for longer may lose its leases, and its rooms with them. That is a matter of
/// speed, and no wrong result.
const STALL: Duration = Duration::from_millis(500);

/// One node's axum server.
struct Server {
    port: u16,
    idle: RefCell<Vec<BufReader<TcpStream>>>,
    room: Semaphore,
}

impl Server {
    fn new(port: u16) -> Self {
        Self { port, idle: RefCell::default(), room: Semaphore::new(CONNECTIONS) }
    }

    /// Whether the move was made.
    async fn play(&self, room: u64) -> bool {
        let _permit = self.room.acquire().await.unwrap();
        let idle = self.idle.borrow_mut().pop();
        let mut connection = match idle {
            Some(connection) => connection,
            None => {
                BufReader::new(TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await.unwrap())
            }
        };
        let request = format!("POST /rooms/{room}/play HTTP/1.1\r\nHost: game\r\n\r\n");
        connection.write_all(request.as_bytes()).await.unwrap();
        // No answer has a body.
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert!(connection.read_line(&mut head).await.unwrap() > 0, "the server has hung up");
        }
        self.idle.borrow_mut().push(connection);
        head.starts_with("HTTP/1.1 204")
    }
}

struct Players {
    ports: Vec<u16>,
    rooms: u64,
    rate: u64,
    /// Those that were acknowledged.
    moves: f64,
    /// These may have been made too.
    failed: f64,
    /// Of any call or tick.
    longest_micros: f64,
}

impl Players {
    /// Calls for as long as `lasting` lives. Returns the calls, and how many of them failed.
    fn call(&self, lasting: Weak<()>) -> (Calls, f64) {
        let servers: Vec<_> = self.ports.iter().copied().map(Server::new).collect();
        let failed = Cell::new(0.0);
        let play = async |call: u64| {
            if !servers[call as usize % servers.len()].play(fastrand::u64(..self.rooms)).await {
                failed.set(failed.get() + 1.0);
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let figures = runtime.block_on(open(self.rate, move |_| lasting.strong_count() == 0, play));
        (Calls::of(&[figures]), failed.get())
    }

    fn during(&mut self, rig: &mut Rig, when: &str, event: impl FnOnce(&mut Rig)) -> Vec<Figure> {
        let earlier = Calls::of(&rig.ask_all("ticks"));
        let (calls, failed) = thread::scope(|scope| {
            let lasting = Arc::new(());
            let players = &*self;
            let watched = Arc::downgrade(&lasting);
            let calling = scope.spawn(|| players.call(watched));
            event(rig);
            drop(lasting);
            calling.join().unwrap()
        });
        self.moves += calls.count - failed;
        self.failed += failed;
        let ticks = Calls::of(&rig.ask_all("ticks"));
        assert!(ticks.count > 0.0 && calls.count > 0.0, "the game stood still");
        for Calls { longest_micros, .. } in [earlier, ticks, calls] {
            self.longest_micros = self.longest_micros.max(longest_micros);
        }
        let millis = |what, micros: f64| Figure::new(format!("{when}: {what}"), micros / 1e3, "ms");
        vec![
            Figure::new(format!("{when}: ticks"), ticks.per_second, "a second"),
            millis("a tick's lateness, median", ticks.p50_micros),
            millis("a tick's lateness, p99", ticks.p99_micros),
            millis("a tick's lateness, worst", ticks.longest_micros),
            Figure::new(format!("{when}: calls"), calls.per_second, "a second"),
            millis("a call, median", calls.p50_micros),
            millis("a call, p99", calls.p99_micros),
            millis("a call, worst", calls.longest_micros),
            Figure::new(format!("{when}: failed"), failed, "calls").at_most(0.0),
        ]
    }
}

pub fn play(options: &Options) -> Vec<Figure> {
    let (rooms, rate, rest) = options.pick((200_000, 2000, 10), (300, 50, 2));
    let plan = options.pick(ClusterSpec::nodes(3), ClusterSpec::nodes(3).shards(12));
    let mut rig = plan.start();
    let began = Instant::now();
    // A first move in each, so that any room that loses its state shows in the sum.
    let moves = rig.ask(&format!("play rooms {rooms} 1"))[0];
    assert_eq!(moves, rooms as f64);
    let what = format!("opening {} rooms", number(rooms as f64));
    let mut figures = vec![Figure::new(what, began.elapsed().as_secs_f64(), "s")];

    let ports = rig.ask_all("listen").iter().map(|it| it[0] as u16).collect();
    let mut players = Players { ports, rooms, rate, moves, failed: 0.0, longest_micros: 0.0 };
    figures.extend(players.during(&mut rig, "at rest", |_| sleep(Duration::from_secs(rest))));
    let memory = rig.callers.iter().map(Process::resident_bytes).fold(0.0, f64::max);
    figures.push(Figure::new("at rest: memory of the largest node", memory / 1e6, "MB"));

    let began = Instant::now();
    figures.extend(players.during(&mut rig, "moving", |rig| plan.join(rig)));
    figures.push(Figure::new(
        "until the fourth node has its share",
        began.elapsed().as_secs_f64(),
        "s",
    ));
    let kept = rig.ask(&format!("play rooms {rooms} 0"))[0];
    assert!(kept <= players.moves + players.failed, "some moves were made twice");
    if kept < players.moves {
        for process in &rig.callers {
            process.show_log();
        }
    }
    let lost = (players.moves - kept).max(0.0);
    figures.push(match players.longest_micros < STALL.as_micros() as f64 {
        true => Figure::faults("lost", lost, "moves"),
        false => Figure::new("lost", lost, "moves").at_most(0.0),
    });
    let stopped = rig.ask(&format!("stopped rooms {rooms}"))[0];
    figures.push(Figure::faults("whose timer has stopped", stopped, "rooms"));
    figures
}
