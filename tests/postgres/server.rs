//! A PostgreSQL server of the test's own, on loopback and in a temporary folder.

use std::{
    fs::{self, File},
    net::Ipv4Addr,
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command},
};

use deadpool_postgres::tokio_postgres::{Client, Config, NoTls};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use crate::until;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

pub struct Server {
    folder: TempDir,
    port: u16,
    process: Option<Child>,
    /// Linux gives a bound port to nobody else, and still lets the server listen on it.
    _reserved: Option<TcpSocket>,
}

impl Server {
    pub async fn primary() -> Self {
        Self::made_by("initdb", &["--no-sync", "--auth=trust", "--username=test", "--no-locale"])
            .await
    }

    /// Follows this one by streaming replication.
    pub async fn replica(&self) -> Self {
        let from = format!("--dbname=host=127.0.0.1 port={} user=test", self.port);
        let options = [&*from, "--no-sync", "--write-recovery-conf", "--checkpoint=fast"];
        Self::made_by("pg_basebackup", &options).await
    }

    async fn made_by(program: &str, options: &[&str]) -> Self {
        let (folder, socket) = (TempDir::new().unwrap(), TcpSocket::new_v4().unwrap());
        if geteuid().is_root() {
            chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        socket.set_reuseaddr(true).unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let port = socket.local_addr().unwrap().port();
        let _reserved = cfg!(target_os = "linux").then_some(socket);
        let mut server = Self { folder, port, process: None, _reserved };
        let output = server.command(program).args(options).output().unwrap_or_else(|error| {
            panic!("cannot run {program}: {error}; install PostgreSQL, as `.ci/run` does")
        });
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        server.start().await;
        server
    }

    pub async fn start(&mut self) {
        let (log, mut command) = (self.folder.path().join("log"), self.command("postgres"));
        command.args(["-F", "-h", "127.0.0.1", "-k", "", "-p", &self.port.to_string()]);
        self.process = Some(command.stderr(File::create(&log).unwrap()).spawn().unwrap());
        until("the server answers", async || {
            let ended = self.process.as_mut().unwrap().try_wait().unwrap();
            assert!(ended.is_none(), "{}", fs::read_to_string(&log).unwrap());
            self.config().connect(NoTls).await.is_ok()
        })
        .await;
    }

    /// At once, with no checkpoint: the next start recovers from the log.
    pub fn crash(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        if process.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&process), Signal::QUIT).unwrap();
            process.wait().unwrap();
        }
    }

    pub fn config(&self) -> Config {
        let mut config = Config::new();
        config.host("127.0.0.1").port(self.port).user("test").dbname("postgres");
        config
    }

    /// A connection outside any pool.
    pub async fn client(&self) -> Client {
        let (client, connection) = self.config().connect(NoTls).await.unwrap();
        tokio::spawn(connection);
        client
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(find(program));
        command.current_dir(&self.folder).args(["-D", "data"]);
        // These would point the programs at the developer's own server.
        let theirs = std::env::vars_os().map(|(name, _)| name);
        for name in theirs.filter(|name| name.as_encoded_bytes().starts_with(b"PG")) {
            command.env_remove(name);
        }
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY).env("HOME", self.folder.path());
        }
        command
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.crash();
    }
}

/// Debian keeps the server's programs off the path.
fn find(program: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let folders = versions.map(|version| version.path().join("bin"));
    let newest = folders.filter(|folder| folder.join("postgres").exists()).max();
    newest.as_deref().unwrap_or(Path::new("")).join(program)
}
