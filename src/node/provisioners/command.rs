//! The provisioner that runs the operator's command.

use std::{
    io::{Read, Seek, SeekFrom},
    process::{self, Child, ExitStatus, Stdio},
    time::Duration,
};

use crate::{
    architect::{Provision, Provisioner},
    codec::BoxError,
    config::Config,
    ids::NodeName,
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The end of a failed command's standard error that goes into the decision.
const STDERR_BYTES_MAX: u64 = 300;

pub(super) struct CommandProvisioner {
    words: Vec<String>,
    cluster: String,
}

/// Ends the command if nobody waits for it any more.
struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl KillOnDrop {
    async fn ended(&mut self) -> std::io::Result<ExitStatus> {
        loop {
            match self.0.try_wait()? {
                Some(status) => return Ok(status),
                None => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    }
}

impl CommandProvisioner {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            words: config.architect.provision_command.clone(),
            cluster: config.cluster.name.clone(),
        }
    }

    /// The order goes into variables, so that no name is ever read as an option or as code.
    async fn run(&self, action: &str, order: &Provision) -> Result<(), BoxError> {
        let (program, arguments) = self.words.split_first().ok_or("no command is configured")?;
        let seeds: Vec<_> = order.seeds.iter().map(ToString::to_string).collect();
        // A file, since a pipe would be held open by whatever the command leaves running.
        let mut stderr = tempfile::tempfile()?;
        let child = process::Command::new(program)
            .args(arguments)
            .env("GREENROOM_SCALE_ACTION", action)
            .env("GREENROOM_SCALE_NODE", order.node.as_str())
            .env("GREENROOM_SCALE_NODES", order.nodes.to_string())
            .env("GREENROOM_SCALE_SEEDS", seeds.join(","))
            .env("GREENROOM_SCALE_CLUSTER", &self.cluster)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(stderr.try_clone()?)
            .spawn();
        let child = child.map_err(|error| format!("cannot run {program:?}: {error}"))?;
        let status = KillOnDrop(child).ended().await?;
        if status.success() {
            return Ok(());
        }
        let length = stderr.metadata()?.len();
        let mut end = Vec::new();
        stderr.seek(SeekFrom::Start(length.saturating_sub(STDERR_BYTES_MAX)))?;
        stderr.take(STDERR_BYTES_MAX).read_to_end(&mut end)?;
        Err(format!("{program:?} ended with {status}: {:?}", String::from_utf8_lossy(&end).trim())
            .into())
    }
}

impl Provisioner for CommandProvisioner {
    async fn add(&self, order: &Provision) -> Result<(), BoxError> {
        self.run("add", order).await
    }

    async fn remove(&self, order: &Provision) -> Result<(), BoxError> {
        self.run("remove", order).await
    }

    fn may_remove(&self, _: &NodeName) -> bool {
        true
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    async fn add(words: &[&str]) -> Result<(), String> {
        let command = CommandProvisioner {
            words: words.iter().map(|it| it.to_string()).collect(),
            cluster: "shop".into(),
        };
        let seeds = vec!["127.0.0.1:1".parse().unwrap(), "127.0.0.1:2".parse().unwrap()];
        let order = Provision { node: "$(x);-y".parse().unwrap(), nodes: 4, seeds };
        command.add(&order).await.map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn the_command_gets_the_order_as_text_and_its_complaint_is_kept() {
        assert_eq!(add(&["true"]).await, Ok(()));
        let script = r#"echo "$GREENROOM_SCALE_ACTION $GREENROOM_SCALE_NODE $GREENROOM_SCALE_NODES $GREENROOM_SCALE_SEEDS" >&2; exit 3"#;
        let error = add(&["sh", "-c", script]).await.unwrap_err();
        assert!(error.ends_with(r#"3: "add $(x);-y 4 127.0.0.1:1,127.0.0.1:2""#), "{error}");
        assert!(add(&["./no-such-program"]).await.unwrap_err().starts_with("cannot run"));
    }
}
