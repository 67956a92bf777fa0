//! Who takes part, how each is installed, and the settings that it runs with.

use std::{
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::OnceLock,
    time::Duration,
};

use clap::ValueEnum;
use rustix::process::{Signal, geteuid};

use crate::rig::{ClusterSpec, Process, Rig, free_port, program, secret};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers");

/// Names a `rivals` program that has been built already.
const RIVALS: &str = "PEERS_RIVALS";

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

/// The applications of DBOS. One in Python cannot use a second core.
const DBOS_PROCESSES: usize = 2;

/// What each side of some rows is started with.
#[derive(Clone, Copy)]
pub struct Setup {
    /// 1 for work within a process.
    pub nodes: usize,
    /// Added to each sync.
    pub sync_delay: Duration,
    /// Ours, where they are not the defaults.
    pub settings: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Side {
    Greenroom,
    Actix,
    Ractor,
    Kameo,
    RactorCluster,
    Erlang,
    Redis,
    Etcd,
    Temporal,
    Dbos,
}

impl Side {
    pub fn name(self) -> String {
        self.to_possible_value().unwrap().get_name().into()
    }

    /// The command that installs it, if it is missing.
    pub fn missing(self, setup: Setup) -> Option<&'static str> {
        if !setup.sync_delay.is_zero() && !is_on_path("strace") {
            return Some("apt-get install strace");
        }
        let (is_there, install) = match self {
            Self::Greenroom | Self::Actix | Self::Ractor | Self::Kameo | Self::RactorCluster => {
                return None;
            }
            Self::Erlang => {
                (is_on_path("erl") && is_on_path("erlc"), "apt-get install erlang-base")
            }
            Self::Redis => (is_on_path("redis-server"), "apt-get install redis-server"),
            Self::Etcd => (is_on_path("etcd"), "apt-get install etcd-server"),
            Self::Temporal => (
                is_on_path("temporal") && can_import("temporalio"),
                "micromamba install -c conda-forge temporalio-cli && python3 -m pip install temporalio",
            ),
            Self::Dbos => (
                postgres_folder().is_some() && can_import("dbos"),
                "apt-get install postgresql && python3 -m pip install dbos",
            ),
        };
        (!is_there).then_some(install)
    }

    /// Fresh processes that are ready for work.
    pub fn start(self, setup: Setup) -> Rig {
        let Setup { nodes, sync_delay, settings } = setup;
        let start: fn(&mut Rig, Setup) = match self {
            Self::Greenroom => {
                return ClusterSpec::nodes(nodes).settings(settings).sync_delay(sync_delay).start();
            }
            Self::Actix => |rig, _| rig.callers.push(rival("actix", &[], "")),
            Self::Ractor => |rig, _| rig.callers.push(rival("ractor", &[], "")),
            Self::Kameo => |rig, _| rig.callers.push(rival("kameo", &[], "")),
            Self::RactorCluster => |rig, _| ractor_cluster(rig),
            Self::Erlang => |rig, setup| erlang(rig, setup.nodes),
            Self::Redis => |rig, _| redis(rig),
            Self::Etcd => etcd,
            Self::Temporal => |rig, _| temporal(rig),
            Self::Dbos => dbos,
        };
        // PostgreSQL's user may have no way to the build's folder. This one is on a disk too.
        let mut rig = if self == Self::Dbos { Rig::under("/var/tmp") } else { Rig::empty() };
        start(&mut rig, setup);
        rig.ask_all(&format!("settle {nodes}"));
        rig
    }
}

fn on_path(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).find(|folder| folder.join(program).is_file())
}

fn is_on_path(program: &str) -> bool {
    on_path(program).is_some()
}

/// Debian keeps the server's programs off the path.
fn postgres_folder() -> Option<PathBuf> {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let folders = versions.map(|version| version.path().join("bin"));
    on_path("postgres").or_else(|| folders.filter(|it| it.join("postgres").exists()).max())
}

fn can_import(module: &str) -> bool {
    let import = Command::new("python3").args(["-c", &format!("import {module}")]).output();
    import.is_ok_and(|it| it.status.success())
}

/// The program of the Rust peers. It is a release build also when this is not.
fn rivals() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        std::env::var_os(RIVALS).map(PathBuf::from).unwrap_or_else(|| {
            let package = Path::new(FOLDER).join("rivals");
            assert!(
                package.is_dir(),
                "the Rust peers are only in the repository, not in the crate"
            );
            let mut build = Command::new(env!("CARGO"));
            build.args(["build", "--release", "--locked", "--target-dir", "target"]);
            let status = build.current_dir(&package).stdin(Stdio::null()).status();
            assert!(status.unwrap().success(), "the Rust peers do not build");
            package.join("target/release/rivals")
        })
    })
}

fn rival(role: &str, ports: &[u16], cookie: &str) -> Process {
    let mut command = Command::new(rivals());
    Process::start(
        role,
        command.arg(role).args(ports.iter().map(u16::to_string)).env("COOKIE", cookie),
    )
}

/// `program` in the rig's folder, with `arguments` split at spaces.
fn command(rig: &Rig, program: &str, arguments: &str) -> Command {
    in_folder(rig, Command::new(program), arguments)
}

fn in_folder(rig: &Rig, mut command: Command, arguments: &str) -> Command {
    command.args(arguments.split_whitespace()).current_dir(rig.folder());
    command
}

/// One of the scripts beside this file, for the server at `port`.
fn python(rig: &Rig, name: &str, script: &str, port: u16) -> Process {
    let mut python = command(rig, "python3", "-B");
    Process::start(name, python.arg(format!("{FOLDER}/{script}")).arg(port.to_string()))
}

fn ractor_cluster(rig: &mut Rig) {
    let port = free_port();
    let cookie = secret();
    rig.servers.push(rival("ractor_host", &[port], &cookie));
    rig.callers.push(rival("ractor_caller", &[port], &cookie));
}

/// One scheduler and `delay_send` are its fastest on few cores. The nodes find each other without
/// epmd, and only the host listens.
fn erlang(rig: &mut Rig, nodes: usize) {
    let compiled = command(rig, "erlc", "-Wall -Werror")
        .arg(format!("{FOLDER}/rival.erl"))
        .stdout(std::io::stderr())
        .status();
    assert!(compiled.unwrap().success(), "rival.erl does not compile");
    let mut flags = "+S 1 +P 1048576 -noshell -pa .".to_owned();
    let mut caller = "-run rival serve".to_owned();
    if nodes > 1 {
        let port = free_port();
        let cookie = secret();
        let options = "[{delay_send,true}]";
        flags += &format!(
            " +zdbbl 8192 -setcookie {cookie} -start_epmd false -erl_epmd_port {port} \
             -kernel inet_dist_use_interface {{127,0,0,1}} \
             -kernel inet_dist_listen_options {options} -kernel inet_dist_connect_options {options}"
        );
        let host = format!("{flags} -name host@127.0.0.1 -run rival host");
        rig.servers.push(Process::start("Erlang's host", &mut command(rig, "erl", &host)));
        caller += " -name caller@127.0.0.1 -dist_listen false";
    }
    let caller = format!("{flags} {caller}");
    rig.callers.push(Process::start("Erlang", &mut command(rig, "erl", &caller)));
}

/// It keeps nothing on disk, like our cache.
fn redis(rig: &mut Rig) {
    let port = free_port();
    let mut server = command(rig, "redis-server", &format!("--bind 127.0.0.1 --port {port}"));
    let driver = rival("redis", &[port], "");
    rig.servers.push(Process::start("Redis", server.args(["--save", "", "--appendonly", "no"])));
    rig.callers.push(driver);
}

/// On its defaults, whose election timeout of 1 s is our lease.
fn etcd(rig: &mut Rig, Setup { nodes: members, sync_delay, .. }: Setup) {
    let ports = || (0..members).map(|_| free_port()).collect::<Vec<_>>();
    let clients = ports();
    let peers = ports();
    let url = |port| format!("http://127.0.0.1:{port}");
    rig.callers.push(rival("etcd", &clients, ""));
    let cluster = peers.iter().enumerate().map(|(at, &port)| format!("m{at}={}", url(port)));
    let cluster = cluster.collect::<Vec<_>>().join(",");
    for at in 0..members {
        let client = url(clients[at]);
        let peer = url(peers[at]);
        let arguments = format!(
            "--name m{at} --data-dir m{at} --initial-cluster {cluster} --logger zap --log-level error \
             --listen-client-urls {client} --advertise-client-urls {client} \
             --listen-peer-urls {peer} --initial-advertise-peer-urls {peer}"
        );
        let mut member = in_folder(rig, program("etcd", sync_delay), &arguments);
        // etcd 3.4 asks for this on Arm.
        member.envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")));
        rig.servers.push(Process::start(&format!("etcd m{at}"), &mut member));
    }
}

/// Eager starts and activities spare it trips through its task queues.
fn temporal(rig: &mut Rig) {
    // Left to itself, it can draw one port twice.
    let [port, http, metrics] = [(); 3].map(|()| free_port());
    let arguments = format!(
        "server start-dev --ip 127.0.0.1 --port {port} --http-port {http} --metrics-port {metrics} \
         --headless --log-level error \
         --disable-config-file --disable-config-env \
         --db-filename temporal.db --sqlite-pragma journal_mode=WAL \
         --dynamic-config-value frontend.enableServerVersionCheck=false \
         --dynamic-config-value system.enableEagerWorkflowStart=true \
         --dynamic-config-value system.enableActivityEagerExecution=true"
    );
    let mut server = command(rig, "temporal", &arguments);
    rig.servers
        .push(Process::start("Temporal", server.env("TEMPORAL_VERSION_CHECK_DISABLED", "1")));
    rig.callers.push(python(rig, "Temporal's worker", "temporal_saga.py", port));
}

/// One server on its defaults, which sync each commit.
fn dbos(rig: &mut Rig, setup: Setup) {
    let is_root = geteuid().is_root();
    if is_root {
        chown(rig.folder(), Some(NOBODY), Some(NOBODY)).unwrap();
    }
    let postgres = |name, sync_delay, arguments: &str| {
        let path = postgres_folder().unwrap().join(name);
        let mut command = in_folder(rig, program(path, sync_delay), arguments);
        if is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    };
    let arguments = "-D data --no-sync --auth=trust --username=bench --no-locale --encoding=UTF8";
    let made = postgres("initdb", Duration::ZERO, arguments).output().unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    let port = free_port();
    let arguments = format!("-D data -h 127.0.0.1 -p {port} -c unix_socket_directories=");
    let mut server = postgres("postgres", setup.sync_delay, &arguments);
    rig.servers.push(Process::start("PostgreSQL", &mut server).ending_with(Signal::QUIT));
    for _ in 0..DBOS_PROCESSES {
        rig.callers.push(python(rig, "DBOS", "dbos_saga.py", port));
        // The first creates the tables.
        rig.ask("settle 1");
    }
}
