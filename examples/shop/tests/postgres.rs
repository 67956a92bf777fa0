//! A stand-in for PostgreSQL that knows one query, so that the real driver and the real pool can
//! be tested with no service.

use std::{
    io,
    sync::{Arc, Mutex},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufStream},
    net::{TcpListener, TcpStream},
};

const PRODUCTS: [(&[u8], i64); 2] = [(b"tea", 420), (b"jam", 315)];

/// The ids of two types.
const TEXT: u32 = 25;
const BIGINT: u32 = 20;

pub struct Postgres {
    pub url: String,
    queries: Arc<Mutex<Vec<usize>>>,
}

impl Postgres {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("postgres://shop@{}/shop", listener.local_addr().unwrap());
        let queries = Arc::<Mutex<Vec<usize>>>::default();
        let noted = queries.clone();
        tokio::spawn(async move {
            for connection in 0..usize::MAX {
                let ((stream, _), noted) = (listener.accept().await.unwrap(), noted.clone());
                tokio::spawn(serve(stream, move || noted.lock().unwrap().push(connection)));
            }
        });
        Self { url, queries }
    }

    /// For each query so far, the number of the connection that it came on.
    pub fn queries(&self) -> Vec<usize> {
        self.queries.lock().unwrap().clone()
    }
}

async fn serve(stream: TcpStream, note_query: impl Fn()) -> io::Result<()> {
    let stream = &mut BufStream::new(stream);
    let _startup = read_body(stream).await?;
    let mut replies = vec![(b'R', vec![0; 4]), (b'Z', b"I".to_vec())];
    let mut price = None;
    loop {
        for (tag, body) in replies {
            stream.write_u8(tag).await?;
            stream.write_u32(4 + body.len() as u32).await?;
            stream.write_all(&body).await?;
        }
        stream.flush().await?;
        replies = match (stream.read_u8().await?, read_body(stream).await?) {
            // Parse
            (b'P', _) => vec![(b'1', vec![])],
            // Describe: one parameter, and one column.
            (b'D', _) => {
                let column = [&b"\0\x01cents\0"[..], &[0; 6], &BIGINT.to_be_bytes(), &[0; 8]];
                vec![(b't', [&[0, 1][..], &TEXT.to_be_bytes()].concat()), (b'T', column.concat())]
            }
            // Bind: four bytes follow the parameter.
            (b'B', body) => {
                let is_meant = |sku: &[u8]| body[..body.len() - 4].ends_with(sku);
                price = PRODUCTS.iter().find(|(sku, _)| is_meant(sku)).map(|&(_, cents)| cents);
                vec![(b'2', vec![])]
            }
            // Execute
            (b'E', _) => {
                note_query();
                let row = |it: i64| (b'D', [&[0, 1, 0, 0, 0, 8][..], &it.to_be_bytes()].concat());
                price.map(row).into_iter().chain([(b'C', b"SELECT\0".to_vec())]).collect()
            }
            // Close
            (b'C', _) => vec![(b'3', vec![])],
            // Sync
            (b'S', _) => vec![(b'Z', b"I".to_vec())],
            _ => return Ok(()),
        };
    }
}

async fn read_body(stream: &mut BufStream<TcpStream>) -> io::Result<Vec<u8>> {
    let mut body = vec![0; stream.read_u32().await? as usize - 4];
    stream.read_exact(&mut body).await?;
    Ok(body)
}
