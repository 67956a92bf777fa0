//! Bad bytes on the peer port close the connection that they came on, and no other.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{TcpStream, UdpSocket},
};

use ciborium::{Value, cbor};

use crate::harness::{Cluster, Node, PATIENCE};

const MAGIC_AND_VERSIONS: &[u8] = b"greenrm\0\x02\0\x02\0";

fn connect(node: &Node) -> TcpStream {
    let stream = TcpStream::connect(node.peers).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// A link from `from`, opened as docs/wire.md says.
fn link(from: &Node, to: &Node) -> TcpStream {
    let address = Value::serialized(&from.peers).unwrap();
    let identity = cbor!({
        "cluster_name" => "shop", "name" => from.name, "store" => 1, "generation" => 1,
        "address" => address,
    });
    let hello = cbor!({
        "from" => { "identity" => identity.unwrap(), "cluster" => null },
        "wants" => { "name" => to.name, "lane" => "Calls", "dial" => 1 },
    });
    let mut stream = connect(to);
    let mut body = Vec::new();
    ciborium::into_writer(&hello.unwrap(), &mut body).unwrap();
    let length = (body.len() as u16).to_le_bytes();
    stream.write_all(&[MAGIC_AND_VERSIONS, &length, &body].concat()).unwrap();

    let mut preamble = [0; 14];
    stream.read_exact(&mut preamble).unwrap();
    let mut answer = vec![0; u16::from_le_bytes([preamble[12], preamble[13]]).into()];
    stream.read_exact(&mut answer).unwrap();
    let answer: Result<Value, Value> = ciborium::from_reader(&answer[..]).unwrap();
    answer.expect("the node accepts the link");
    stream
}

#[test]
fn a_garbage_or_oversized_frame_closes_only_its_connection() {
    // The log gives one cause for each machine in ten seconds, so each case gets a node of its own.
    let mut cluster = Cluster::start(3, &[]);
    cluster.nodes[0].write_keys(0..50);
    let handshakes: [(&[u8], _); 2] = [
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak Greenroom's peer protocol"),
        (&[MAGIC_AND_VERSIONS, &[0xff, 0xff]].concat(), "a handshake of 65535 bytes"),
    ];
    let frames: [(&[u8], _); 3] = [
        (&[0x7f, 1, 2, 3], "a frame of unknown kind 127"),
        (&[1, 2, 0xff, 0xff], "a frame of 65535 bytes"),
        (&[2, 0, 5, 0, 2, 0xff, 0xff, 0xff, 0xff], "4294967295 bytes"),
    ];
    let stranger = Node::new("stranger");
    let refuses = |node: &mut Node, mut stream: TcpStream, (bytes, cause): (&[u8], &str)| {
        stream.write_all(bytes).unwrap();
        let end = io::copy(&mut stream, &mut io::sink()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)), "{end:?}");
        node.process().says(cause);
    };
    for (node, case) in cluster.nodes.iter_mut().zip(handshakes) {
        refuses(node, connect(node), case);
    }
    for (node, case) in cluster.nodes.iter_mut().zip(frames) {
        refuses(node, link(&stranger, node), case);
    }
    let socket = UdpSocket::bind(stranger.peers).unwrap();
    socket.send_to(&[0xff; 200], cluster.nodes[0].peers).unwrap();
    cluster.nodes[0].process().says("dropped a datagram");

    let status = cluster.nodes[0].status();
    assert!(status.all_connected && status.node_count == 3, "{status:?}");
    assert_eq!(cluster.nodes[2].missing_keys(0..50), [""; 0]);
}
