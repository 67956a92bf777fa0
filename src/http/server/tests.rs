//! WebSockets and streams on an application's routes.

use std::convert::Infallible;

use axum::{
    body::Body,
    extract::ws::{WebSocket, WebSocketUpgrade},
    routing::get,
};
use futures_util::{SinkExt, StreamExt, stream};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    task::JoinHandle,
    time::Instant,
};
use tokio_tungstenite::{
    WebSocketStream, client_async,
    tungstenite::{Error, Message},
};

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

fn routes() -> Router {
    let echo = async |mut socket: WebSocket| {
        while let Some(Ok(message)) = socket.recv().await {
            let _ = socket.send(message).await;
        }
    };
    let hourly = || {
        let lines = stream::unfold(Duration::ZERO, async |pause| {
            sleep(pause).await;
            Some((Ok::<_, Infallible>("tick\n"), HOUR))
        });
        Body::from_stream(lines)
    };
    Router::new()
        .route("/echo", get(async move |upgrade: WebSocketUpgrade| upgrade.on_upgrade(echo)))
        .route("/hourly", get(async move || hourly()))
        .route("/busy", get(async || Problem::unavailable("too_many_requests", "it is busy")))
}

async fn serve(connections_max: usize) -> (SocketAddr, CancellationToken, JoinHandle<()>) {
    let listen = ([127, 0, 0, 1], 0).into();
    let config = HttpConfig { listen, connections_max, ..HttpConfig::default() };
    let server = Server::bind(&config).await.unwrap();
    let address = server.address();
    let stop = CancellationToken::new();
    let served = tokio::spawn(server.serve(routes(), stop.clone().cancelled_owned()));
    (address, stop, served)
}

async fn upgrade<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
) -> Result<WebSocketStream<S>, Error> {
    client_async("ws://localhost/echo", stream).await.map(|(socket, _)| socket)
}

async fn assert_echoes(socket: &mut WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>) {
    socket.send(Message::text("hello")).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), Message::text("hello"));
}

async fn read_tick(client: &mut (impl AsyncRead + Unpin)) {
    let mut read = Vec::new();
    while !read.ends_with(b"tick\n") {
        read.push(client.read_u8().await.unwrap());
    }
}

/// The client's end of a connection that is served on virtual time.
fn connect_in_memory(stopping: &CancellationToken) -> (tokio::io::DuplexStream, JoinHandle<()>) {
    let (client, server) = tokio::io::duplex(4096);
    let settings = ConnectionSettings {
        router: routes(),
        keeps_alive: true,
        is_crowded: Arc::default(),
        room_wanted: Arc::default(),
        stopping: stopping.clone(),
    };
    (client, tokio::spawn(connection::serve_stream(server, settings)))
}

#[tokio::test]
async fn a_websocket_works_and_holds_its_place_until_it_closes() {
    let (address, _stop, _served) = serve(1).await;
    let open = async || upgrade(TcpStream::connect(address).await.unwrap()).await;
    let mut first = open().await.unwrap();
    assert_echoes(&mut first).await;
    let refused = open().await.unwrap_err();
    assert!(matches!(&refused, Error::Http(it) if it.status() == 503), "{refused}");
    drop(first);
    let reopened = async { while open().await.is_err() {} };
    timeout(Duration::from_secs(60), reopened).await.expect("its place is free again");
}

#[tokio::test]
async fn a_slow_probe_past_the_limit_outlasts_the_connections_that_were_silent_before_it() {
    let (address, _stop, _served) = serve(1).await;
    let connect = async || TcpStream::connect(address).await.unwrap();
    let _admitted = upgrade(connect().await).await.unwrap();
    let places = SURPLUS_MAX.min(files::unadmitted_max());
    let mut older = stream::iter(0..places).then(|_| connect()).collect::<Vec<_>>().await;
    let mut probe = connect().await;
    let _newer = stream::iter(0..places / 4).then(|_| connect()).collect::<Vec<_>>().await;
    assert_eq!(older[0].read(&mut [0]).await.unwrap(), 0);
    probe.write_all(b"GET /healthz HTTP/1.1\r\n\r\n").await.unwrap();
    assert_eq!(probe.read_u8().await.expect("the probe is answered"), b'H');
}

#[tokio::test]
async fn a_client_that_is_refused_loses_its_connection_only_when_those_are_scarce() {
    let (address, _stop, _served) = serve(2).await;
    let mut clients = Vec::new();
    for is_closed in [false, true] {
        let mut client = TcpStream::connect(address).await.unwrap();
        client.write_all(b"GET /busy HTTP/1.1\r\n\r\n").await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(client.read_u8().await.unwrap().into());
        }
        assert_eq!(head.contains("connection: close"), is_closed, "{head}");
        clients.push(client);
    }
}

#[tokio::test]
async fn idle_connections_make_room_when_those_are_scarce_and_silent_streams_stay() {
    let idle_after = async |request: &[u8]| {
        let (address, _stop, _served) = serve(3).await;
        let connect = async || TcpStream::connect(address).await.unwrap();
        let mut socket = upgrade(connect().await).await.unwrap();
        let [mut stream, mut idle] = [connect().await, connect().await];
        stream.write_all(b"GET /hourly HTTP/1.1\r\n\r\n").await.unwrap();
        read_tick(&mut stream).await;
        idle.write_all(request).await.unwrap();
        while upgrade(connect().await).await.is_err() {
            sleep(Duration::from_millis(100)).await;
        }
        idle.read_to_end(&mut Vec::new()).await.unwrap();
        assert_echoes(&mut socket).await;
        while let Ok(read) = stream.try_read(&mut [0; 16]) {
            assert_ne!(read, 0, "the stream was closed");
        }
    };
    let both = join(idle_after(b""), idle_after(b"GET /none HTTP/1.1\r\n\r\n"));
    timeout(Duration::from_secs(45), both).await.expect("they end before their 65 s");
}

#[tokio::test]
async fn a_websocket_ends_with_its_server() {
    let (address, stop, served) = serve(1).await;
    let mut socket = upgrade(TcpStream::connect(address).await.unwrap()).await.unwrap();
    assert_echoes(&mut socket).await;
    stop.cancel();
    served.await.unwrap();
    let end = timeout(Duration::from_secs(60), socket.next()).await.expect("it is closed");
    assert!(!matches!(end, Some(Ok(_))), "{end:?}");
}

#[tokio::test(start_paused = true)]
async fn a_silent_websocket_stays_open_and_does_not_hold_up_a_stop() {
    let stopping = CancellationToken::new();
    let (client, served) = connect_in_memory(&stopping);
    let mut socket = upgrade(client).await.unwrap();
    sleep(HOUR).await;
    assert_echoes(&mut socket).await;
    stopping.cancel();
    timeout(Duration::from_millis(10), served).await.expect("it ends at once").unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_silent_stream_stays_open_and_does_not_hold_up_a_stop() {
    let stopping = CancellationToken::new();
    let (mut client, served) = connect_in_memory(&stopping);
    client.write_all(b"GET /hourly HTTP/1.1\r\n\r\n").await.unwrap();
    let start = Instant::now();
    read_tick(&mut client).await;
    read_tick(&mut client).await;
    assert!(start.elapsed() >= HOUR);
    stopping.cancel();
    timeout(DRAIN_TIMEOUT / 4, served).await.expect("it ends well before the cut-off").unwrap();
    let mut rest = String::new();
    client.read_to_string(&mut rest).await.unwrap();
    assert!(!rest.ends_with("0\r\n\r\n"), "a stream that was cut looks whole");
}
