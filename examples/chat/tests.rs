use std::{net::SocketAddr, ops::Range, time::Duration};

use futures_util::{SinkExt, StreamExt};
use greenroom::{Config, Node};
use tempfile::TempDir;
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::{Builder, Runtime},
    time::{sleep, timeout},
};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async, tungstenite::Message};

use crate::{
    room::{self, LINE_BYTES_MAX, Line, Say},
    session::Frame,
};

/// Longer than any loaded machine stalls.
const PATIENCE: Duration = Duration::from_secs(60);

const ROOM: &str = "lobby";

/// A node and its web server, whose runtime takes all its sockets along when it ends.
struct Host {
    node: Node,
    address: SocketAddr,
    server: Option<Runtime>,
    _folder: TempDir,
}

impl Host {
    async fn cluster(size: usize) -> Vec<Self> {
        let mut hosts = Vec::<Self>::new();
        for number in 0..size {
            let (mut config, folder) = (Config::default(), TempDir::new().unwrap());
            config.cluster.seeds = hosts.iter().map(|it| it.node.address().to_string()).collect();
            (config.cluster.bootstrap_expect, config.cluster.shards) = (size, 4);
            config.node.name = format!("chat-{number}").parse().unwrap();
            config.node.data_dir = folder.path().into();
            config.node.listen.set_port(0);
            config.actors.schedulers = 1;
            // A crowded machine would keep costing the leaders a shorter one.
            config.cluster.lease = Duration::from_secs(2);
            let node = Node::builder(config).entity(room::entity()).start().await.unwrap();

            let server =
                Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
            let listener = server.spawn(TcpListener::bind("127.0.0.1:0")).await.unwrap().unwrap();
            let address = listener.local_addr().unwrap();
            server.spawn(axum::serve(listener, crate::app(node.clone())).into_future());
            hosts.push(Self { node, address, server: Some(server), _folder: folder });
        }
        for host in &hosts {
            host.node.ready(PATIENCE).await.unwrap();
        }
        hosts
    }

    /// With no hand-over, and no word to peers or clients.
    async fn kill(mut self) {
        self.close();
        self.node.abort().await.unwrap();
    }

    fn close(&mut self) {
        self.server.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.close();
    }
}

/// The index of the host that the room lives on.
async fn home_of_room(hosts: &[Host]) -> usize {
    let node = &hosts[0].node;
    let finding = async {
        loop {
            let shards = node.cluster_status().await.shards;
            let shard = shards.iter().find(|it| Some(it.id) == node.shard_of(ROOM)).unwrap();
            match hosts.iter().position(|it| Some(it.node.name()) == shard.leader.as_ref()) {
                Some(home) => return home,
                None => sleep(Duration::from_millis(20)).await,
            }
        }
    };
    timeout(PATIENCE, finding).await.unwrap()
}

/// Does what the page does, except that it reconnects only when it is told to.
struct Client {
    name: String,
    socket: WebSocketStream<MaybeTlsStream<TcpStream>>,
    heard: Vec<Line>,
    unheard: Vec<Say>,
}

impl Client {
    async fn join(host: &Host) -> Self {
        Self::resume(host, host.node.name().to_string(), Vec::new(), Vec::new()).await
    }

    async fn resume(host: &Host, name: String, heard: Vec<Line>, unheard: Vec<Say>) -> Self {
        let after = heard.last().map_or(0, |line| line.number);
        let url = format!("ws://{}/rooms/{ROOM}?after={after}", host.address);
        let (socket, _) = connect_async(url).await.unwrap();
        let mut client = Self { name, socket, heard, unheard: Vec::new() };
        for said in unheard {
            client.send(said).await;
        }
        client
    }

    async fn send(&mut self, said: Say) {
        self.socket.send(Message::text(serde_json::to_string(&said).unwrap())).await.unwrap();
        self.unheard.push(said);
    }

    async fn count(&mut self, numbers: Range<usize>) {
        for text in numbers.map(|number| number.to_string()) {
            let author = self.name.clone();
            self.send(Say { id: format!("{author}/{text}"), author, text }).await;
        }
    }

    async fn next(&mut self) -> Frame {
        let frame = timeout(PATIENCE, self.socket.next()).await.expect("nothing came");
        serde_json::from_str(frame.expect("the socket closed").unwrap().to_text().unwrap()).unwrap()
    }

    async fn hear_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self) {
            let frame = self.next().await;
            let Frame::Line(line) = frame else { panic!("{frame:?}") };
            self.unheard.retain(|said| said.id != line.said.id);
            self.heard.push(line);
        }
    }

    fn heard_from(&self, author: &str) -> Vec<usize> {
        let lines = self.heard.iter().filter(|line| line.said.author == author);
        lines.map(|line| line.said.text.parse().unwrap()).collect()
    }
}

/// Each says one more line, which any repeat of its earlier ones would come before. Then both must
/// have heard the same, with each one's lines once and in order.
async fn assert_whole(mut clients: [Client; 2], said: usize) {
    for client in &mut clients {
        client.count(said..said + 1).await;
    }
    let names = clients.each_ref().map(|client| client.name.clone());
    for client in &mut clients {
        client.hear_until(|it| names.iter().all(|name| it.heard_from(name).contains(&said))).await;
        assert!(client.heard.iter().map(|line| line.number).eq(1..=2 * (said as u64 + 1)));
        for name in &names {
            assert_eq!(client.heard_from(name), Vec::from_iter(0..=said));
        }
    }
    assert_eq!(clients[0].heard, clients[1].heard);
}

async fn close(hosts: Vec<Host>) {
    futures_util::future::join_all(hosts.into_iter().map(Host::kill)).await;
}

#[tokio::test]
async fn when_the_rooms_node_dies_sessions_go_on_over_the_same_sockets() {
    let mut hosts = Host::cluster(3).await;
    let mut clients = Vec::new();
    for host in &hosts {
        clients.push(Client::join(host).await);
    }
    let home = home_of_room(&hosts).await;
    clients.remove(home);
    let Ok([mut one, mut other]) = <[Client; 2]>::try_from(clients) else { unreachable!() };

    one.count(0..30).await;
    other.count(0..30).await;
    one.hear_until(|it| it.heard.len() == 5).await;
    hosts.remove(home).kill().await;
    one.count(30..40).await;
    other.count(30..40).await;

    assert_whole([one, other], 40).await;
    close(hosts).await;
}

#[tokio::test]
async fn when_a_clients_own_node_dies_it_resumes_on_another() {
    // Once on another node than the room's, and once on the same.
    for distance in [1, 0] {
        let mut hosts = Host::cluster(3).await;
        let own = (home_of_room(&hosts).await + distance) % 3;
        let doomed = hosts.remove(own);
        let (mut mover, mut stayer) = (Client::join(&doomed).await, Client::join(&hosts[0]).await);

        // Of the mover's lines, 3 have come back, 7 more are in the room, and 20 are on their way.
        mover.count(0..10).await;
        mover.hear_until(|it| it.heard.len() == 3).await;
        stayer.hear_until(|it| it.heard.len() == 10).await;
        mover.count(10..30).await;
        doomed.kill().await;
        let closing = async { while let Some(Ok(_)) = mover.socket.next().await {} };
        timeout(PATIENCE, closing).await.unwrap();

        stayer.count(0..30).await;
        stayer.hear_until(|it| it.unheard.is_empty()).await;
        let mover = Client::resume(&hosts[1], mover.name, mover.heard, mover.unheard).await;
        assert_whole([mover, stayer], 30).await;
        close(hosts).await;
    }
}

#[tokio::test]
async fn text_arrives_as_it_was_typed_and_a_bad_frame_is_refused_with_its_cause() {
    let hosts = Host::cluster(1).await;
    let mut client = Client::join(&hosts[0]).await;
    let say = |id: &str, text: &str| Say { id: id.into(), author: "<b>".into(), text: text.into() };
    let typed = say("1", "<img src=x> \"},{\\ \r\n\0 ünï 🎭");
    client.send(typed.clone()).await;
    client.hear_until(|it| it.unheard.is_empty()).await;

    client.send(say("1", "another")).await;
    client.send(say("2", &"x".repeat(LINE_BYTES_MAX))).await;
    client.send(say(&"3".repeat(1500), "")).await;
    client.socket.send(Message::text("{}")).await.unwrap();
    for cause in ["another command", "at most 2000 bytes", "too large", "missing field `id`"] {
        let frame = client.next().await;
        assert!(matches!(&frame, Frame::Refused { why, .. } if why.contains(cause)), "{frame:?}");
    }
    client.send(say("4", "still here")).await;
    client.hear_until(|it| it.heard.len() == 2).await;
    let lines = [(1, typed), (2, say("4", "still here"))];
    assert_eq!(client.heard, lines.map(|(number, said)| Line { number, said }));
    close(hosts).await;
}
