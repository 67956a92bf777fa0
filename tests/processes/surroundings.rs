//! What a shell, a supervisor, a log collector or a resource limit does to a node.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::harness::{Client, Node, Process, until};

const FEW_SHARDS: (&str, &str) = ("GREENROOM_CLUSTER_SHARDS", "2");

/// A shell in the node's folder. In `script`, `"$@"` is the command that runs the node.
fn shell(node: &Node, script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script, "sh", env!("CARGO_BIN_EXE_greenroom"), "node", "--config"]);
    command.arg(node.folder.path().join("node.toml")).current_dir(node.folder.path());
    command.env_clear().envs([FEW_SHARDS]).stdin(Stdio::null());
    command
}

/// A node whose standard streams are the test's to choose.
struct RawProcess(Child);

impl RawProcess {
    fn start(node: &Node, command: &mut Command) -> Self {
        let mut running = Self(command.spawn().unwrap());
        until(|| {
            assert_eq!(running.0.try_wait().unwrap(), None, "it has ended");
            let answer = get(node.http, "/readyz").map_err(|error| error.to_string())?;
            answer.starts_with("HTTP/1.1 200").then_some(()).ok_or(answer)
        });
        running
    }

    fn terminate(&mut self) -> Option<i32> {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        until(|| self.0.try_wait().unwrap().ok_or("it still runs".into())).code()
    }
}

impl Drop for RawProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The whole answer, on a connection of its own.
fn get(address: SocketAddr, path: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    io::read_to_string(stream)
}

fn assert_takes_a_write(client: &mut Client) {
    let added = client.json("POST /v1/entities/counter/1/add", r#"{"n": 1}"#);
    assert!(added["value"].as_u64() > Some(0), "{added}");
}

/// Each malformed request is a line of the log, at the level `debug`.
fn log_until_lines_are_dropped(node: &Node) {
    until(|| {
        for _ in 0..500 {
            assert!(get(node.http, "no path").expect("the node answers").contains(" 400 "));
        }
        let metrics = get(node.http, "/metrics").expect("the node answers");
        let count =
            metrics.lines().find_map(|it| it.strip_prefix("greenroom_dropped_log_lines_total "));
        let count: f64 = count.expect("the lines are counted").parse().unwrap();
        (count > 0.0).then_some(()).ok_or("no line was dropped".into())
    });
}

fn start_with_unread_log(node: &Node) -> (RawProcess, io::PipeReader) {
    let (reader, writer) = io::pipe().unwrap();
    let mut command = shell(node, r#"exec "$@" >&2"#);
    let running =
        RawProcess::start(node, command.env("RUST_LOG", "greenroom=debug").stderr(writer));
    log_until_lines_are_dropped(node);
    (running, reader)
}

#[test]
fn a_node_whose_log_nobody_reads_serves_counts_the_dropped_lines_and_stops() {
    let node = Node::new("a");
    let (mut running, _reader) = start_with_unread_log(&node);
    assert_takes_a_write(&mut node.client());
    assert_eq!(running.terminate(), Some(0));
}

#[test]
fn a_reader_that_comes_back_is_told_of_the_gap_and_gets_the_last_words() {
    let node = Node::new("a");
    let (mut running, mut reader) = start_with_unread_log(&node);
    let read = std::thread::spawn(move || {
        let mut log = String::new();
        reader.read_to_string(&mut log).map(|_| log)
    });
    assert_eq!(running.terminate(), Some(0));
    let log = read.join().unwrap().unwrap();
    assert!(log.contains("lines of the log were dropped") && log.contains("the node has stopped"));
}

#[test]
fn a_log_that_cannot_be_written_costs_only_its_lines() {
    let closed_pipe = |_: &Node| Stdio::from(io::pipe().unwrap().1);
    let past_the_size_limit = |node: &Node| {
        let path = node.folder.path().join("log");
        let file = File::options().create(true).append(true).open(path).unwrap();
        file.set_len(4 << 30).unwrap();
        Stdio::from(file)
    };
    let full_disk = |_: &Node| File::options().write(true).open("/dev/full").unwrap().into();
    let mut logs: Vec<fn(&Node) -> Stdio> = vec![past_the_size_limit, closed_pipe];
    if cfg!(target_os = "linux") {
        logs.push(full_disk);
    }
    for log in logs {
        let node = Node::new("a");
        // Shells count this limit in blocks of 512 or 1,024 bytes.
        let mut command = shell(&node, r#"ulimit -f 2097152 && exec "$@" >&2"#);
        let mut running = RawProcess::start(&node, command.stderr(log(&node)));
        log_until_lines_are_dropped(&node);
        assert_takes_a_write(&mut node.client());
        assert_eq!(running.terminate(), Some(0));
    }
}

#[test]
fn a_node_runs_without_standard_streams_a_working_directory_or_a_readable_environment() {
    let node = Node::new("a");
    let script = r#"mkdir gone && cd gone && rmdir ../gone && export ODD="$(printf '\377')" &&
        export RUST_LOG="$ODD" && exec "$@" <&- >&- 2>&-"#;
    let mut command = shell(&node, script);
    command.env("GREENROOM_NODE_DATA_DIR", node.folder.path().join("data"));
    let mut running = RawProcess::start(&node, command.env("PATH", "/bin:/usr/bin"));
    assert_takes_a_write(&mut node.client());
    assert_eq!(running.terminate(), Some(0));
}

#[tokio::test]
async fn an_embedded_node_without_a_working_directory_says_so() {
    // A whole process shares that directory, so the test runs again in one of its own.
    let folder = tempfile::tempdir().unwrap();
    if std::env::current_dir().is_ok() {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"mkdir gone && cd gone && rmdir ../gone && exec "$0" "$1""#]);
        shell.arg(std::env::current_exe().unwrap()).arg("an_embedded_node_without_a_working");
        let report =
            String::from_utf8(shell.current_dir(&folder).output().unwrap().stdout).unwrap();
        return assert!(report.contains("ok. 1 passed"), "{report}");
    }
    let mut config = greenroom::Config::default();
    config.node.data_dir = folder.path().into();
    config.node.listen = ([127, 0, 0, 1], 0).into();
    let error = greenroom::Node::builder(config).start().await.err().unwrap();
    assert!(error.to_string().contains("working directory"), "{error}");
}

#[test]
fn idle_connections_cannot_take_the_descriptors_of_the_store() {
    let node = Node::new("a");
    let mut process = Process::start(&mut shell(&node, r#"ulimit -n 128 && exec "$@""#));
    process.says("the node is ready");
    let mut writer = node.client();
    assert_takes_a_write(&mut writer);
    // Enough to make the store write several tables.
    let signal = json!({ "padding": "x".repeat(200_000) }).to_string();
    let mut idle = Vec::new();
    for round in 0..60 {
        // The node hangs up on some, so they are renewed.
        if round % 10 == 0 {
            idle.truncate(64);
            let ports = [node.http; 200].into_iter().chain([node.peers; 100]);
            idle.extend(ports.map(|port| TcpStream::connect(port).expect("the node listens")));
        }
        let path = format!("/v1/workflows/approval/{round}");
        let started = writer.ask(&format!("POST {path}"), r#"{"timeout_ms": 600000}"#);
        assert_eq!(started.status, 201, "{}", started.text());
        let signalled = writer.ask(&format!("POST {path}/signals/decision"), &signal);
        assert_eq!(signalled.status, 202, "{}", signalled.text());
    }
    let health = get(node.http, "/healthz").unwrap();
    assert!(health.starts_with("HTTP/1.1 200"), "{health}");
    assert_eq!(process.end_with(Signal::TERM), Some(0));
    assert!(!process.stderr().contains("Too many open files"));
}

fn ready_node() -> Node {
    let mut node = Node::new("a");
    node.start(&[FEW_SHARDS]);
    node.process().says("the node is ready");
    node
}

#[test]
fn signals_that_ask_for_no_stop_leave_a_node_serving() {
    let mut node = ready_node();
    let signals = [Signal::HUP, Signal::USR1, Signal::USR2, Signal::PIPE, Signal::TTOU];
    for signal in signals {
        kill_process(node.process().id(), signal).unwrap();
        assert_takes_a_write(&mut node.client());
    }
    assert_eq!(node.process().end_with(Signal::TERM), Some(0));
}

#[test]
fn a_node_that_has_used_up_its_processor_time_hands_over_and_fails() {
    let mut node = ready_node();
    assert_eq!(node.process().end_with(Signal::XCPU), Some(1));
    node.process().says("the node has stopped");
    node.process().says("SIGXCPU");
}

#[test]
fn repeated_warnings_of_the_processor_limit_do_not_cut_a_stop_short() {
    let mut node = ready_node();
    let mut client = begin_request(&node);
    kill_process(node.process().id(), Signal::XCPU).unwrap();
    node.process().says("stopping");
    let stopping = Instant::now();
    until(|| {
        node.process().assert_running();
        kill_process(node.process().id(), Signal::XCPU).unwrap();
        let is_past_echoes = stopping.elapsed() > Duration::from_secs(2);
        is_past_echoes.then_some(()).ok_or("it may pass for an echo".into())
    });
    assert_eq!(client.exchange(b"v").status, 204);
    node.process().says("the node has stopped");
}

/// A request whose body never comes, which holds up a stop.
fn begin_request(node: &Node) -> Client {
    let mut client = node.client();
    let head = client.compose("PUT /v1/cache/k\nContent-Length: 1\nExpect: 100-continue");
    client.send(head.as_bytes());
    assert_eq!(client.receive_head().status, 100);
    client
}

#[test]
fn signals_that_arrive_together_are_one_request_to_stop() {
    let mut node = ready_node();
    let mut client = begin_request(&node);
    for signal in [Signal::STOP, Signal::INT, Signal::TERM, Signal::CONT] {
        kill_process(node.process().id(), signal).unwrap();
    }
    node.process().says("stopping");
    assert_eq!(client.exchange(b"v").status, 204);
    assert_eq!(node.process().exit_code(), Some(0));
}

#[test]
fn a_later_signal_cuts_a_stop_short() {
    let mut node = ready_node();
    let _client = begin_request(&node);
    let process = node.process();
    until(|| {
        kill_process(process.id(), Signal::TERM).unwrap();
        let log = process.stderr();
        log.contains("a second signal").then_some(()).ok_or(log)
    });
    assert_eq!(process.exit_code(), Some(1));
}

#[test]
fn a_signal_ends_a_start_that_is_waiting() {
    // A twin waits five seconds for its name, and then fails.
    let first = ready_node();
    let twin = Node::new("a");
    twin.configure(&[first.peers], 1);
    let mut process = Process::start(&mut twin.command(&["node"]));
    process.says("is in use by the live node");
    assert_eq!(process.end_with(Signal::TERM), Some(0));
}
