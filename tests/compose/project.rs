//! A Compose project of the test's own, which is removed however the test ends.

use std::{
    fs::{self, Permissions},
    net::{IpAddr, SocketAddr},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, Output, Stdio},
};

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cluster-config/docker");

/// Names that Docker does not know go to no outside resolver. A squatter is a node alone on its
/// loopback, there only to hold an address of the network.
const OVERRIDES: &str = "
x-private: &private {dns: [127.0.0.1], dns_search: [.]}
x-squatter: &squatter
  <<: *private
  image: ${GREENROOM_IMAGE}
  healthcheck: {disable: true}
  environment:
    GREENROOM_CLUSTER_SHARDS: '1'
    GREENROOM_NODE_LISTEN: 127.0.0.1:7101
    GREENROOM_HTTP_LISTEN: 127.0.0.1:8101
services: {a: *private, b: *private, c: *private, first-squatter: *squatter, second-squatter: *squatter}
";

/// Waits for the end of its input, which comes even if the test is killed. Then it removes what
/// has the project's label, and prints what is left. Compose may still be making things as the
/// test dies, so it looks more than once.
const JANITOR: &str = r#"
read -r _
label=label=com.docker.compose.project=$0
left() { docker "$@" --quiet --filter "$label"; }
for _ in 1 2 3; do
  {
    left ps --all | xargs -r docker rm --force --volumes
    left network ls | xargs -r docker network rm
    left volume ls | xargs -r docker volume rm
    docker image rm "$0"
  } >/dev/null 2>&1
  sleep 1
done
rm -rf "$1"
left ps --all; left network ls; left volume ls; docker image ls --quiet "$0"
"#;

pub struct Project {
    /// Also the image's.
    name: String,
    folder: PathBuf,
    /// Compose is a plug-in of `docker`, or a program of its own.
    compose: &'static [&'static str],
    janitor: Option<Child>,
}

impl Project {
    /// Builds the image, and starts the three nodes from a copy of the Compose file.
    pub fn up() -> Self {
        let answers =
            |words: &&[&str]| run(Command::new(words[0]).args(&words[1..]).arg("version"));
        let compose = [&["docker", "compose"][..], &["docker-compose"]];
        let compose = compose.into_iter().find(|it| answers(it).is_ok()).expect("Compose is there");
        let name = format!("greenroom-test-{}", &random_hex()[..12]);
        let folder = tempfile::tempdir().unwrap().keep();
        let mut janitor = Command::new("sh");
        // In a group of its own, which Ctrl-C does not reach.
        janitor.args(["-c", JANITOR, &name]).arg(&folder).process_group(0);
        let janitor = janitor.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok();
        assert!(janitor.is_some(), "cannot run sh");
        let project = Self { name, folder, compose, janitor };

        let (folder, secrets) = (&project.folder, project.folder.join("secrets"));
        fs::copy(format!("{FILES}/compose.yaml"), folder.join("compose.yaml")).unwrap();
        fs::write(folder.join("test.yaml"), OVERRIDES).unwrap();
        fs::create_dir(&secrets).unwrap();
        fs::set_permissions(&secrets, Permissions::from_mode(0o700)).unwrap();
        for file in ["cluster_secret", "http_token"].map(|name| secrets.join(name)) {
            fs::write(&file, random_hex() + "\n").unwrap();
            fs::set_permissions(file, Permissions::from_mode(0o644)).unwrap();
        }
        let mut build = Command::new(format!("{FILES}/build-from-host.sh"));
        build.args([env!("CARGO_BIN_EXE_greenroom"), "--tag", &project.name]);
        run(build.env("TMPDIR", folder)).unwrap();
        let size = docker(&["image", "ls", "--format", "{{.Size}}", &project.name]).unwrap();
        eprintln!("the image {} has {size}", project.name);
        project.compose(&["up", "-d", "a", "b", "c"]);
        project
    }

    pub fn token(&self) -> String {
        fs::read_to_string(self.folder.join("secrets/http_token")).unwrap().trim().into()
    }

    #[track_caller]
    pub fn compose(&self, arguments: &[&str]) {
        let mut command = Command::new(self.compose[0]);
        command.args(&self.compose[1..]).current_dir(&self.folder);
        command.args(["-p", &self.name, "-f", "compose.yaml", "-f", "test.yaml"]).args(arguments);
        // With no port named, Docker picks a free one.
        command.envs(["PORT_A", "PORT_B", "PORT_C"].map(|name| (name, "")));
        run(command.env("GREENROOM_IMAGE", &self.name)).unwrap();
    }

    /// A command of `docker` that ends in the service's container.
    #[track_caller]
    pub fn container(&self, arguments: &[&str], service: &str) -> String {
        docker(&[arguments, &[&self.id(service)]].concat()).unwrap()
    }

    pub fn inspect(&self, service: &str, format: &str) -> String {
        self.container(&["inspect", "--format", format], service)
    }

    pub fn address(&self, service: &str) -> IpAddr {
        let format = "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}";
        self.inspect(service, format).parse().unwrap()
    }

    pub fn port(&self, service: &str) -> Result<SocketAddr, String> {
        let text = docker(&["port", &self.id(service), "8101/tcp"])?;
        let port: SocketAddr = text.parse().map_err(|_| format!("{service} is at {text:?}"))?;
        assert!(port.ip().is_loopback(), "{service} is published on {port}");
        Ok(port)
    }

    /// Runs `greenroom` in the container, with that one's settings.
    pub fn exec(&self, service: &str, arguments: &[&str]) -> Result<String, String> {
        docker(&[&["exec", &self.id(service), "greenroom"], arguments].concat())
    }

    /// `verb` is `connect` or `disconnect`.
    pub fn network(&self, verb: &str, service: &str) {
        let network = format!("{}_default", self.name);
        let alias: &[&str] = if verb == "connect" { &["--alias", service] } else { &[] };
        self.container(&[&["network", verb], alias, &[&network]].concat(), service);
    }

    /// Docker gives out the lowest free address, which is the one that a node has just given up.
    pub fn take_an_address(&self, squatter: &str) {
        self.compose(&["up", "-d", squatter]);
    }

    /// Returns the ids of what could not be removed.
    pub fn remove(mut self) -> String {
        let output = self.janitor.take().unwrap().wait_with_output().unwrap();
        String::from_utf8_lossy(&output.stdout).into()
    }

    fn id(&self, service: &str) -> String {
        let project = format!("label=com.docker.compose.project={}", self.name);
        let service = format!("label=com.docker.compose.service={service}");
        docker(&["ps", "--all", "--quiet", "--filter", &project, "--filter", &service]).unwrap()
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        let Some(janitor) = self.janitor.take() else { return };
        for node in crate::NODES {
            eprintln!("--- the log of {node}");
            let _ = Command::new("docker").args(["logs", "--tail", "60", &self.id(node)]).status();
        }
        let _ = janitor.wait_with_output();
    }
}

fn docker(arguments: &[&str]) -> Result<String, String> {
    run(Command::new("docker").args(arguments))
}

/// Standard output, or after a failure all that it said.
fn run(command: &mut Command) -> Result<String, String> {
    let output = command.stdin(Stdio::null()).output().map_err(|it| format!("{command:?}: {it}"));
    let Output { status, stdout, stderr } = output?;
    let [stdout, stderr] =
        [stdout, stderr].map(|it| String::from_utf8_lossy(&it).trim().to_owned());
    if status.success() { Ok(stdout) } else { Err(format!("{status}: {stdout} {stderr}")) }
}

fn random_hex() -> String {
    [(); 4].map(|()| format!("{:016x}", getrandom::u64().unwrap())).concat()
}
