//! Who takes part, how each is installed, and the settings that it runs with.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::OnceLock,
};

use clap::ValueEnum;

use crate::rig::{ClusterSpec, Process, Rig, free_port, secret};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers");

/// Names a `rivals` program that has been built already.
const RIVALS: &str = "PEERS_RIVALS";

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
}

impl Side {
    pub fn name(self) -> String {
        self.to_possible_value().unwrap().get_name().into()
    }

    /// The command that installs it, if it is missing.
    pub fn missing(self) -> Option<&'static str> {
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
                is_on_path("temporal") && has_temporal_sdk(),
                "micromamba install -c conda-forge temporalio-cli && python3 -m pip install temporalio",
            ),
        };
        (!is_there).then_some(install)
    }

    /// Fresh processes that are ready for work. `nodes` is 1 for work within a process.
    pub fn start(self, nodes: usize) -> Rig {
        let start: fn(&mut Rig, usize) = match self {
            Self::Greenroom => return ClusterSpec::nodes(nodes).start(),
            Self::Actix => |rig, _| rig.callers.push(rival("actix", &[], "")),
            Self::Ractor => |rig, _| rig.callers.push(rival("ractor", &[], "")),
            Self::Kameo => |rig, _| rig.callers.push(rival("kameo", &[], "")),
            Self::RactorCluster => |rig, _| ractor_cluster(rig),
            Self::Erlang => erlang,
            Self::Redis => |rig, _| redis(rig),
            Self::Etcd => etcd,
            Self::Temporal => |rig, _| temporal(rig),
        };
        let mut rig = Rig::empty();
        start(&mut rig, nodes);
        rig.ask(&format!("settle {nodes}"));
        rig
    }
}

fn is_on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

fn has_temporal_sdk() -> bool {
    let import = Command::new("python3").args(["-c", "import temporalio"]).output();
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
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).current_dir(rig.folder());
    command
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
    let compiled = command(rig, "erlc", "")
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
fn etcd(rig: &mut Rig, members: usize) {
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
        let mut member = command(rig, "etcd", &arguments);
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
    let mut worker = command(rig, "python3", "");
    worker.arg(format!("{FOLDER}/saga.py")).arg(port.to_string());
    rig.callers.push(Process::start("Temporal's worker", &mut worker));
}
