//! The child processes, with their ports, folders and logs. None outlives [`Nodes`].

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::{
    proxy::BIND_TRIES,
    usage::{self, Reading, Resource},
};
use crate::sim::{
    plan::{Edge, Effect, node_name},
    scenario::Spec,
};

/// What the sample application's worker says in the panic that a scenario asks for.
const INJECTED_PANIC: &str = "the job was asked to panic";

pub(super) struct Nodes {
    /// Before `folder`, so that the processes are dead when it is removed.
    pub(super) all: Vec<Node>,
    pub(super) folder: TempDir,
}

pub(super) struct Node {
    pub(super) peers: SocketAddr,
    pub(super) http: SocketAddr,
    number: usize,
    folder: PathBuf,
    log: PathBuf,
    child: Option<Child>,
    /// False before it joins, and after it has stopped by itself.
    is_wanted: bool,
    /// The faults that keep it down, and those that keep it paused.
    downs: usize,
    pauses: usize,
    starts: usize,
    wipes: usize,
    is_stopping: bool,
    is_draining: bool,
    _reserved: [Option<TcpSocket>; 2],
}

impl Nodes {
    pub(super) fn new(count: usize, founders: usize, logs: Option<&Path>) -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix("greenroom-chaos-").tempdir()?;
        let logs = logs.unwrap_or(folder.path());
        fs::create_dir_all(logs)?;
        let all = (0..count).map(|number| {
            let (peers, first) = reserve()?;
            let (http, second) = reserve()?;
            let name = node_name(number);
            let folder = folder.path().join(name.as_str());
            let log = logs.join(format!("{name}.log"));
            fs::create_dir(&folder)?;
            File::create(&log)?;
            Ok(Node {
                peers,
                http,
                number,
                folder,
                log,
                child: None,
                is_wanted: number < founders,
                downs: 0,
                pauses: 0,
                starts: 0,
                wipes: 0,
                is_stopping: false,
                is_draining: false,
                _reserved: [first, second],
            })
        });
        Ok(Self { all: all.collect::<io::Result<_>>()?, folder })
    }

    /// Writes each node's file. `fronts` are the addresses at which the nodes reach each other.
    pub(super) fn configure(&self, spec: &Spec, fronts: &[SocketAddr]) -> io::Result<()> {
        let founders = &fronts[..spec.cluster.nodes];
        self.all.iter().zip(fronts).try_for_each(|(node, &front)| {
            let mut config = spec.settings.clone();
            let site = spec.cluster.site(node.number);
            config.cluster.seeds = founders.iter().map(SocketAddr::to_string).collect();
            config.cluster.bootstrap_expect = founders.len();
            // The proxies tell dialers apart by the name in their handshake.
            (config.cluster.secret, config.cluster.secret_file) = (None, None);
            config.cluster.accepted_secrets.clear();
            (config.node.name, config.node.zone) = (site.name, site.zone);
            (config.node.region, config.node.data_dir) = (site.region, node.folder.join("data"));
            (config.node.listen, config.node.advertise) = (node.peers, Some(front.to_string()));
            // The run's own clients speak plain HTTP, on loopback.
            (config.http.token, config.http.token_file) = (None, None);
            (config.http.tls_certificate_file, config.http.tls_key_file) = (None, None);
            config.http.listen = node.http;
            let text = toml::to_string(&config).map_err(io::Error::other)?;
            fs::write(node.folder.join("node.toml"), text)
        })
    }

    /// Notices processes that have ended, and starts those that are due. Returns what went wrong.
    pub(super) fn tend(&mut self) -> io::Result<Vec<String>> {
        self.all.iter_mut().filter_map(|node| node.tend().transpose()).collect()
    }

    /// Those that have a process, paused or not.
    pub(super) fn running(&self) -> Vec<usize> {
        self.all.iter().filter(|node| node.child.is_some()).map(|node| node.number).collect()
    }

    /// What those that have a process take of the machine. `at` is the run's time.
    pub(super) fn usage(&self, at: Duration) -> Vec<Reading> {
        let mut readings = Vec::new();
        for node in &self.all {
            let Some(process) = node.child.as_ref().map(Child::id) else { continue };
            for (resource, life, amount) in [
                (Resource::Memory, node.starts, usage::resident_bytes(process)),
                (Resource::Files, node.starts, usage::open_files(process)),
                (Resource::Disk, node.wipes, Some(usage::disk_bytes(&node.folder.join("data")))),
            ] {
                let node = node.number;
                readings.extend(amount.map(|amount| Reading { at, node, resource, life, amount }));
            }
        }
        readings
    }

    /// The panics in the logs that the scenario did not ask for.
    pub(super) fn panics(&self) -> io::Result<Vec<String>> {
        let mut panics = Vec::new();
        for node in &self.all {
            let mut lines = node.log_lines()?;
            while let Some(line) = lines.find(|line| line.contains(" panicked at ")) {
                // Where RUST_LOG hides our line, the standard hook writes two.
                let report = match line.contains(" ERROR ") {
                    true => line,
                    false => format!("{line} {}", lines.next().unwrap_or_default()),
                };
                if !report.contains(INJECTED_PANIC) {
                    panics.push(format!("{}: {report}", node_name(node.number)));
                }
            }
        }
        Ok(panics)
    }
}

impl Node {
    /// Does the part of a fault that concerns the process.
    pub(super) fn suffer(&mut self, effect: Effect, edge: Edge) -> io::Result<()> {
        match (effect, edge) {
            (Effect::Crash | Effect::PowerLoss | Effect::Wipe, Edge::Begin) => {
                self.downs += 1;
                self.kill();
                let data = self.folder.join("data");
                if effect == Effect::Wipe && data.exists() {
                    fs::remove_dir_all(data)?;
                    self.wipes += 1;
                }
            }
            (Effect::Stop, Edge::Begin) => {
                self.downs += 1;
                // A second signal would cut the hand-over short.
                if !std::mem::replace(&mut self.is_stopping, true) {
                    self.signal(Signal::TERM)?;
                }
            }
            (Effect::Crash | Effect::PowerLoss | Effect::Wipe | Effect::Stop, Edge::End) => {
                self.downs -= 1;
            }
            (Effect::Pause, Edge::Begin) => {
                self.pauses += 1;
                self.signal(Signal::STOP)?;
            }
            (Effect::Pause, Edge::End) => {
                self.pauses -= 1;
                if self.pauses == 0 {
                    self.signal(Signal::CONT)?;
                }
            }
            (Effect::Join, Edge::Begin) => self.is_wanted = true,
            (Effect::Drain, Edge::Begin) => self.is_draining = true,
            _ => {}
        }
        Ok(())
    }

    fn tend(&mut self) -> io::Result<Option<String>> {
        let Some(child) = &mut self.child else {
            if self.is_wanted && self.downs == 0 && self.pauses == 0 {
                self.start()?;
            }
            return Ok(None);
        };
        let Some(status) = child.try_wait()? else { return Ok(None) };
        self.child = None;
        // SIGTERM may have come before the process could catch it.
        let is_clean = status.success()
            || std::os::unix::process::ExitStatusExt::signal(&status)
                == Some(Signal::TERM.as_raw());
        if self.is_stopping && is_clean {
            return Ok(None);
        }
        self.is_wanted = self.is_stopping;
        let said = self.log_lines()?.filter(|line| line.starts_with("error: ")).last();
        let name = node_name(self.number);
        let said = said.unwrap_or("it gave no reason".into());
        // A drained node stops by itself, and refuses to start again.
        let is_drained = self.is_draining && (status.success() || said.contains("was drained"));
        Ok((!is_drained).then(|| format!("{name} stopped ({status}); {said}")))
    }

    fn start(&mut self) -> io::Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["node", "--config"]).arg(self.folder.join("node.toml"));
        // They would override the file, and could point a child at a real cluster or its data.
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"GREENROOM_") {
                command.env_remove(name);
            }
        }
        // The symbols for a process's first backtrace stay in memory, and would look like a leak.
        command.env("RUST_BACKTRACE", "0");
        let log = File::options().append(true).open(&self.log)?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        (self.child, self.is_stopping) = (Some(command.spawn()?), false);
        self.starts += 1;
        Ok(())
    }

    /// The id is safe to use, since a child is only reaped where it is also forgotten.
    fn signal(&self, signal: Signal) -> io::Result<()> {
        self.child.iter().try_for_each(|child| Ok(kill_process(Pid::from_child(child), signal)?))
    }

    fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    fn log_lines(&self) -> io::Result<impl Iterator<Item = String> + use<>> {
        let lines = BufReader::new(File::open(&self.log)?).split(b'\n').map_while(Result::ok);
        Ok(lines.map(|line| String::from_utf8_lossy(&line).into_owned()))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Linux gives a bound port to nobody else, yet lets a node listen on it as long as the socket
/// that holds it does not. So no other program gets the port of a node that is down.
fn reserve() -> io::Result<(SocketAddr, Option<TcpSocket>)> {
    for _ in 0..BIND_TRIES {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = socket.local_addr()?;
        if UdpSocket::bind(address).is_ok() {
            return Ok((address, cfg!(target_os = "linux").then_some(socket)));
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}
