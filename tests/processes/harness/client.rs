//! One HTTP connection. It sends exactly what it is told to, which a library would refuse to do.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
};

use serde_json::Value;

use super::PATIENCE;

pub struct Client(BufReader<TcpStream>);

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).expect("the node listens");
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(stream))
    }

    /// `head` is the method and the path, and then any headers, each on a line of its own.
    pub fn ask(&mut self, head: &str, body: impl AsRef<[u8]>) -> Answer {
        let (mut lines, body) = (head.lines(), body.as_ref());
        let first = lines.next().unwrap();
        let headers: String = lines.map(|header| format!("{header}\r\n")).collect();
        let length = body.len();
        let head =
            format!("{first} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {length}\r\n\r\n");
        self.exchange(&[head.as_bytes(), body].concat())
    }

    /// The JSON of a request that must succeed.
    pub fn json(&mut self, head: &str, body: &str) -> Value {
        let answer = self.ask(head, body);
        assert_eq!(answer.status, 200, "{head}: {}", answer.text());
        assert_eq!(answer.headers["content-type"], "application/json");
        serde_json::from_slice(&answer.body).unwrap()
    }

    pub fn exchange(&mut self, request: &[u8]) -> Answer {
        self.0.get_mut().write_all(request).expect("the node takes the request");
        let lines = self.0.by_ref().lines().map(|line| line.expect("the node answers"));
        let mut lines = lines.take_while(|line| !line.is_empty());
        let status = lines.next().expect("the node answers")[9..12].parse().unwrap();
        let header = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        };
        let headers: BTreeMap<_, _> = lines.filter_map(header).collect();
        let mut body = vec![0; headers.get("content-length").map_or(0, |it| it.parse().unwrap())];
        self.0.read_exact(&mut body).expect("the answer is whole");
        Answer { status, headers, body }
    }
}

impl Answer {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }
}
