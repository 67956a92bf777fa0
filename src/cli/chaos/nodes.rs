//! The child processes, with their ports, folders and logs. None outlives [`NodeProcesses`].

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    net::SocketAddr,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::{
    proxy::bind_free_port,
    usage::{self, Resource, UsageReading},
};
use crate::sim::{
    names::node_name,
    plan::{ActiveFaults, FaultEdge, FaultEffect},
    scenario::ScenarioSpec,
};

/// What the sample application's worker says in the panic that a scenario asks for.
const INJECTED_PANIC: &str = "the job was asked to panic";

pub(super) struct NodeProcesses {
    /// Before `folder`, so that the processes are dead when it is removed.
    pub(super) all: Vec<NodeProcess>,
    pub(super) folder: TempDir,
}

pub(super) struct NodeProcess {
    /// Where it listens for its peers, who reach it through the proxy.
    pub(super) peers: SocketAddr,
    pub(super) http: SocketAddr,
    number: usize,
    folder: PathBuf,
    log: PathBuf,
    child: Option<Child>,
    /// False before it joins, and after it has stopped by itself.
    is_wanted: bool,
    starts: usize,
    wipes: usize,
    is_stopping: bool,
    is_draining: bool,
    _reserved: [Option<TcpSocket>; 2],
}

impl NodeProcesses {
    pub(super) async fn new(
        count: usize,
        founders: usize,
        logs: Option<&Path>,
    ) -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix("greenroom-chaos-").tempdir()?;
        let logs = logs.unwrap_or(folder.path());
        fs::create_dir_all(logs)?;
        let mut all = Vec::new();
        for number in 0..count {
            let (peers, first) = reserve().await?;
            let (http, second) = reserve().await?;
            let name = node_name(number);
            let folder = folder.path().join(name.as_str());
            let log = logs.join(format!("{name}.log"));
            fs::create_dir(&folder)?;
            File::create(&log)?;
            all.push(NodeProcess {
                peers,
                http,
                number,
                folder,
                log,
                child: None,
                is_wanted: number < founders,
                starts: 0,
                wipes: 0,
                is_stopping: false,
                is_draining: false,
                _reserved: [first, second],
            });
        }
        Ok(Self { all, folder })
    }

    /// Writes each node's file. `advertised` are the proxy's addresses for the nodes.
    pub(super) fn configure(
        &self,
        spec: &ScenarioSpec,
        advertised: &[SocketAddr],
    ) -> io::Result<()> {
        self.all.iter().try_for_each(|node| {
            let mut config =
                spec.cluster.node_config(&spec.settings, node.number, &|it| advertised[it]);
            // The proxies tell dialers apart by the name in their handshake.
            config.cluster.secret = None;
            config.cluster.secret_file = None;
            config.cluster.accepted_secrets.clear();
            config.node.data_dir = node.folder.join("data");
            config.node.listen = node.peers;
            config.node.advertise = Some(advertised[node.number].to_string());
            // The run's own clients speak plain HTTP, on loopback.
            config.http.token = None;
            config.http.token_file = None;
            config.http.tls_certificate_file = None;
            config.http.tls_key_file = None;
            config.http.listen = node.http;
            let text = toml::to_string(&config).map_err(io::Error::other)?;
            fs::write(node.folder.join("node.toml"), text)
        })
    }

    /// Notices processes that have ended, and starts those that are due. Returns what went wrong.
    pub(super) fn supervise(&mut self, active: &ActiveFaults) -> io::Result<Vec<String>> {
        self.all.iter_mut().filter_map(|node| node.supervise(active).transpose()).collect()
    }

    /// Those that have a process, paused or not.
    pub(super) fn running(&self) -> Vec<usize> {
        self.all.iter().filter(|node| node.child.is_some()).map(|node| node.number).collect()
    }

    /// What those that have a process take of the machine. `at` is the run's time.
    pub(super) fn usage(&self, at: Duration) -> Vec<UsageReading> {
        let mut readings = Vec::new();
        for node in &self.all {
            let Some(process) = node.child.as_ref().map(Child::id) else { continue };
            for (resource, incarnation, amount) in [
                (Resource::Memory, node.starts, usage::resident_bytes(process)),
                (Resource::Files, node.starts, usage::open_files(process)),
                (Resource::Disk, node.wipes, Some(usage::disk_bytes(&node.folder.join("data")))),
            ] {
                let node = node.number;
                readings.extend(amount.map(|amount| UsageReading {
                    at,
                    node,
                    resource,
                    incarnation,
                    amount,
                }));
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

impl NodeProcess {
    /// Does the part of a fault that concerns the process. `active` has had this edge already.
    pub(super) fn apply_fault(
        &mut self,
        effect: FaultEffect,
        edge: FaultEdge,
        active: &ActiveFaults,
    ) -> io::Result<()> {
        match (effect, edge) {
            (FaultEffect::Crash | FaultEffect::PowerLoss | FaultEffect::Wipe, FaultEdge::Begin) => {
                self.kill();
                let data = self.folder.join("data");
                if effect == FaultEffect::Wipe && data.exists() {
                    fs::remove_dir_all(data)?;
                    self.wipes += 1;
                }
            }
            // A second signal would cut the hand-over short.
            (FaultEffect::Stop, FaultEdge::Begin) if !self.is_stopping => {
                self.is_stopping = true;
                self.signal(Signal::TERM)?;
            }
            (FaultEffect::Pause, FaultEdge::Begin) => self.signal(Signal::STOP)?,
            (FaultEffect::Pause, FaultEdge::End) if !active.pauses(self.number) => {
                self.signal(Signal::CONT)?
            }
            (FaultEffect::Join, FaultEdge::Begin) => self.is_wanted = true,
            (FaultEffect::Drain, FaultEdge::Begin) => self.is_draining = true,
            _ => {}
        }
        Ok(())
    }

    fn supervise(&mut self, active: &ActiveFaults) -> io::Result<Option<String>> {
        let Some(child) = &mut self.child else {
            if self.is_wanted && !active.keeps_down(self.number) && !active.pauses(self.number) {
                self.start()?;
            }
            return Ok(None);
        };
        let Some(status) = child.try_wait()? else { return Ok(None) };
        self.child = None;
        // SIGTERM may have come before the process could catch it.
        let is_clean = status.success() || status.signal() == Some(Signal::TERM.as_raw());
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
        self.child = Some(command.spawn()?);
        self.is_stopping = false;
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

impl Drop for NodeProcess {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Linux gives a bound port to nobody else, yet lets a node listen on it as long as the socket
/// that holds it does not. So no other program gets the port of a node that is down.
async fn reserve() -> io::Result<(SocketAddr, Option<TcpSocket>)> {
    let (socket, _) = bind_free_port().await?;
    Ok((socket.local_addr()?, cfg!(target_os = "linux").then_some(socket)))
}
