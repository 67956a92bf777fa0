//! Drives etcd by gRPC, on one connection to its leader, which spares each write a hop.

use std::{error::Error, net::Ipv4Addr, time::Duration};

use bytes::{BufMut, Bytes};
use futures_util::{StreamExt, stream};
use h2::client::{Builder, SendRequest};
use http::{Request, Uri};
use prost::Message;
use tokio::{net::TcpStream, sync::mpsc, time::sleep};

use crate::{
    POLL,
    load::{after, closed, open, visit},
    work::{VALUE_BYTES, WorkOrder, answer, key_of, value},
};

/// A write that a member has passed on to a dead leader hangs for seconds. So after a death a new
/// one is sent this often, without waiting for the others.
const PROBE_EVERY: Duration = Duration::from_millis(10);

/// More probes than are sent in the seconds that one hangs.
const PROBES_MAX: usize = 1024;

/// h2 hangs up when its unread replies, at 256 bytes each, come to half of this. The default has
/// room for fewer replies than there are callers.
const WINDOW: u32 = 16 << 20;

type Outcome<T> = Result<T, Box<dyn Error>>;

/// `PutRequest`'s key and value, and `RangeRequest`'s key and end.
#[derive(Message)]
struct Pair {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    second: Vec<u8>,
}

#[derive(Message)]
struct RangeResponse {
    #[prost(message, repeated, tag = "2")]
    kvs: Vec<KeyValue>,
}

#[derive(Message)]
struct KeyValue {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(int64, tag = "4")]
    version: i64,
    #[prost(bytes = "vec", tag = "5")]
    value: Vec<u8>,
}

#[derive(Message)]
struct StatusResponse {
    #[prost(message, optional, tag = "1")]
    header: Option<ResponseHeader>,
    #[prost(uint64, tag = "4")]
    leader: u64,
}

#[derive(Message)]
struct ResponseHeader {
    #[prost(uint64, tag = "2")]
    member_id: u64,
}

struct Member {
    connection: SendRequest<Bytes>,
    put: Uri,
    range: Uri,
    status: Uri,
}

impl Member {
    async fn connect(port: u16) -> Outcome<Self> {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
        socket.set_nodelay(true)?;
        let (connection, running) =
            Builder::new().initial_connection_window_size(WINDOW).handshake(socket).await?;
        tokio::spawn(running);
        let uri =
            |method| format!("http://127.0.0.1:{port}/etcdserverpb.{method}").parse().unwrap();
        let [put, range, status] = ["KV/Put", "KV/Range", "Maintenance/Status"].map(uri);
        Ok(Self { connection, put, range, status })
    }

    async fn call<R: Message + Default>(&self, method: &Uri, request: impl Message) -> Outcome<R> {
        let mut frame = vec![0];
        frame.put_u32(request.encoded_len() as u32);
        request.encode(&mut frame)?;
        let head = Request::post(method).header("content-type", "application/grpc");
        let mut connection = self.connection.clone().ready().await?;
        let (response, mut body) =
            connection.send_request(head.header("te", "trailers").body(())?, false)?;
        body.send_data(frame.into(), true)?;

        let ((head, mut body), mut frame) = (response.await?.into_parts(), Vec::new());
        while let Some(chunk) = body.data().await.transpose()? {
            body.flow_control().release_capacity(chunk.len())?;
            frame.extend(chunk);
        }
        let trailers = body.trailers().await?.unwrap_or(head.headers);
        match frame.get(5..).filter(|_| trailers.get("grpc-status").is_some_and(|it| it == "0")) {
            Some(reply) => Ok(R::decode(reply)?),
            None => Err(format!("etcd refuses: {trailers:?}").into()),
        }
    }

    async fn put(&self, key: u64, call: u64) -> Outcome<()> {
        self.call(&self.put, Pair { key: format!("item-{key}").into(), second: value(call) }).await
    }

    /// The writes that each key has taken.
    async fn count(&self, keys: u64) -> Vec<f64> {
        let items = Pair { key: "item-".into(), second: "item.".into() };
        let RangeResponse { mut kvs } = self.call(&self.range, items).await.unwrap();
        assert!(kvs.len() as u64 == keys && kvs.iter().all(|it| it.value.len() == VALUE_BYTES));
        kvs.sort_by_key(|it| it.key["item-".len()..].parse::<u64>().unwrap());
        kvs.iter().map(|it| it.version as f64).collect()
    }

    async fn recover(&self, keys: u64) -> f64 {
        let ticks = stream::repeat(()).then(|()| sleep(PROBE_EVERY));
        let probes = ticks.map(|()| self.put(0, 0)).buffer_unordered(PROBES_MAX);
        probes.any(async |outcome| outcome.is_ok()).await;
        let insist = async |key| {
            while self.put(key, key).await.is_err() {
                sleep(PROBE_EVERY).await;
            }
            1
        };
        visit(keys, insist).await
    }
}

/// The leader's place among `ports`, if all members are up and name the same.
async fn leader(ports: &[u16]) -> Option<usize> {
    let mut ids = Vec::new();
    let mut leaders = Vec::new();
    for &port in ports {
        let member = Member::connect(port).await.ok()?;
        let status: StatusResponse = member.call(&member.status, ()).await.ok()?;
        ids.push(status.header?.member_id);
        leaders.push(status.leader);
    }
    ids.iter().position(|id| leaders.iter().all(|leader| leader == id))
}

async fn await_leader(ports: &[u16]) -> usize {
    loop {
        match leader(ports).await {
            Some(leader) => return leader,
            None => sleep(POLL).await,
        }
    }
}

pub async fn drive(ports: Vec<u16>, mut orders: mpsc::Receiver<WorkOrder>) {
    let ports = &ports[..];
    let mut member = Member::connect(ports[await_leader(ports).await]).await.unwrap();
    while let Some(order) = orders.recv().await {
        let write = async |keys, call| member.put(key_of(call, keys), call).await.unwrap();
        answer(&match order.parts() {
            ("settle", _) => Vec::new(),
            ("fill items", &[keys]) => {
                vec![visit(keys, async |key| member.put(key, key).await.map(|()| 1).unwrap()).await]
            }
            ("closed items" | "closed keyed items", &[keys, callers, millis]) => {
                closed(callers, millis, async |call| write(keys, call).await).await
            }
            ("open items", &[keys, rate, millis]) => {
                open(rate, after(millis), async |call| write(keys, call).await).await
            }
            ("count items", &[keys]) => member.count(keys).await,
            ("recover items", &[keys]) => vec![member.recover(keys).await],
            // Turns to a member that will survive, and names the one to kill.
            ("leave leader", []) => {
                let leader = await_leader(ports).await;
                member = Member::connect(ports[(leader + 1) % ports.len()]).await.unwrap();
                vec![leader as f64]
            }
            _ => order.refuse(),
        });
    }
}
