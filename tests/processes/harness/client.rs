//! One HTTP connection. It sends exactly what it is told to, which a library would refuse to do.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
};

use serde_json::Value;

use super::PATIENCE;

pub struct Client {
    stream: BufReader<TcpStream>,
    token: Option<String>,
}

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
        Self { stream: BufReader::new(stream), token: None }
    }

    /// It sends `token` with each request that it composes.
    pub fn with_token(self, token: Option<&str>) -> Self {
        Self { token: token.map(str::to_owned), ..self }
    }

    /// `head` is the method and the path, and then any headers, each on a line of its own.
    pub fn ask(&mut self, head: &str, body: impl AsRef<[u8]>) -> Answer {
        let body = body.as_ref();
        let head = self.compose(&format!("{}\nContent-Length: {}", head.trim_end(), body.len()));
        self.exchange(&[head.as_bytes(), body].concat())
    }

    /// Such a head as it is sent, with the token and, unless it has one, a `Host`.
    pub fn compose(&self, head: &str) -> String {
        let mut lines = head.lines();
        let first = format!("{} HTTP/1.1", lines.next().unwrap());
        let host = (!head.contains("\nHost:")).then(|| "Host: localhost".to_owned());
        let token = self.token.iter().map(|token| format!("Authorization: Bearer {token}"));
        let lines = [first].into_iter().chain(host).chain(token).chain(lines.map(str::to_owned));
        lines.map(|line| line + "\r\n").collect::<String>() + "\r\n"
    }

    /// The JSON of a request that must succeed.
    pub fn json(&mut self, head: &str, body: &str) -> Value {
        let answer = self.ask(head, body);
        assert_eq!(answer.status, 200, "{head}: {}", answer.text());
        assert_eq!(answer.headers["content-type"], "application/json");
        serde_json::from_slice(&answer.body).unwrap()
    }

    pub fn exchange(&mut self, request: &[u8]) -> Answer {
        self.send(request);
        self.receive()
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.stream.get_mut().write_all(bytes).expect("the node takes the request");
    }

    pub fn receive(&mut self) -> Answer {
        let mut answer = self.receive_head();
        let length = answer.headers.get("content-length").map_or(0, |it| it.parse().unwrap());
        answer.body = vec![0; length];
        self.stream.read_exact(&mut answer.body).expect("the answer is whole");
        answer
    }

    pub fn receive_head(&mut self) -> Answer {
        let lines = self.stream.by_ref().lines().map(|line| line.expect("the node answers"));
        let mut lines = lines.take_while(|line| !line.is_empty());
        let status = lines.next().expect("the node answers")[9..12].parse().unwrap();
        let header = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        };
        Answer { status, headers: lines.filter_map(header).collect(), body: Vec::new() }
    }
}

impl Answer {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }
}
