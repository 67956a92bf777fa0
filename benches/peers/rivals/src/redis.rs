//! Drives Redis with pipelines of commands that were encoded beforehand. Each reply is compared
//! with the bytes that it must be, so the driver parses nothing.

use std::{cell::RefCell, net::Ipv4Addr};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::mpsc,
    time::sleep,
};

use crate::{
    POLL,
    load::closed,
    work::{WorkOrder, answer, key_of, value},
};

const PIPELINE: u64 = 16;

/// Commands, and the replies that they must get.
#[derive(Default)]
struct Exchange {
    commands: Vec<u8>,
    replies: Vec<u8>,
}

impl Exchange {
    fn add(&mut self, command: &[&[u8]], reply: &[u8]) {
        self.commands.extend(format!("*{}\r\n", command.len()).bytes());
        self.commands.extend(command.iter().flat_map(|part| bulk(part)));
        self.replies.extend(reply);
    }

    async fn run(&self, connection: &mut TcpStream) {
        connection.write_all(&self.commands).await.unwrap();
        let mut buffer = [0; 4096];
        let mut left = &self.replies[..];
        while !left.is_empty() {
            let count = connection.read(&mut buffer).await.unwrap();
            assert!(count > 0, "Redis has closed the connection");
            left = left.strip_prefix(&buffer[..count]).expect("the replies are the right ones");
        }
    }
}

fn bulk(bytes: &[u8]) -> Vec<u8> {
    [format!("${}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

/// For all keys, a pipeline at a time.
fn exchanges(keys: u64, add: impl Fn(&mut Exchange, &[u8], &[u8])) -> Vec<Exchange> {
    assert!(keys.is_multiple_of(PIPELINE), "the keys fill whole pipelines");
    let pipeline = |first| {
        let mut exchange = Exchange::default();
        for key in first..first + PIPELINE {
            add(&mut exchange, format!("key-{key}").as_bytes(), &value(key));
        }
        exchange
    };
    (0..keys).step_by(PIPELINE as usize).map(pipeline).collect()
}

async fn connect(port: u16) -> TcpStream {
    loop {
        match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
            Ok(connection) => return connection.set_nodelay(true).map(|()| connection).unwrap(),
            Err(_) => sleep(POLL).await,
        }
    }
}

pub async fn drive(port: u16, mut orders: mpsc::Receiver<WorkOrder>) {
    let mut first = connect(port).await;
    while let Some(order) = orders.recv().await {
        answer(&match order.parts() {
            ("settle", _) => Vec::new(),
            ("fill cache", &[keys]) => {
                for set in
                    exchanges(keys, |it, key, value| it.add(&[b"SET", key, value], b"+OK\r\n"))
                {
                    set.run(&mut first).await;
                }
                vec![keys as f64]
            }
            ("closed cache", &[keys, in_flight, millis]) => {
                get(port, keys, in_flight, millis).await
            }
            _ => order.refuse(),
        });
    }
}

async fn get(port: u16, keys: u64, in_flight: u64, millis: u64) -> Vec<f64> {
    let gets = exchanges(keys, |it, key, value| it.add(&[b"GET", key], &bulk(value)));
    let clients = in_flight / PIPELINE;
    let idle = RefCell::new(Vec::new());
    for _ in 0..clients {
        let connection = connect(port).await;
        idle.borrow_mut().push(connection);
    }
    let pipeline = async |call| {
        let mut connection = idle.borrow_mut().pop().unwrap();
        gets[key_of(call, gets.len() as u64) as usize].run(&mut connection).await;
        idle.borrow_mut().push(connection);
    };
    let mut figures = closed(clients, millis, pipeline).await;
    figures[0] *= PIPELINE as f64;
    figures
}
