//! The provisioner that starts nodes as processes on this machine.
//!
//! Each has a folder with its settings, its data, its log and its process id. It is a member like
//! any other, so it outlives the node that started it.

use std::{
    fs::{self, File},
    io::ErrorKind,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::{
    architect::{Provision, Provisioner},
    codec::BoxError,
    collections::VecMap,
    config::Config,
    ids::NodeName,
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// A process that ends sooner has failed to start.
const STARTED_AFTER: Duration = Duration::from_secs(1);

/// A drained node stops by itself well within this.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct LocalProvisioner {
    config: Config,
    children: Mutex<VecMap<NodeName, Arc<Mutex<Child>>>>,
}

async fn ended(child: &Mutex<Child>) {
    while matches!(child.lock().try_wait(), Ok(None)) {
        sleep(POLL_INTERVAL).await;
    }
}

impl LocalProvisioner {
    pub(super) fn new(config: &Config) -> Self {
        Self { config: config.clone(), children: Mutex::default() }
    }

    fn root(&self) -> std::io::Result<PathBuf> {
        let data_dir = std::path::absolute(&self.config.node.data_dir)?;
        let beside = || data_dir.with_added_extension("nodes");
        std::path::absolute(self.config.architect.provision_dir.clone().unwrap_or_else(beside))
    }

    /// This node's settings, with a name, a folder and ports of its own.
    fn settings(&self, order: &Provision) -> std::io::Result<Config> {
        let mut config = self.config.clone();
        let root = self.root()?;
        config.cluster.seeds = order.seeds.iter().map(ToString::to_string).collect();
        config.node.name = order.node.clone();
        config.node.advertise = None;
        config.node.data_dir = root.join(order.node.as_str()).join("data");
        config.node.listen.set_port(0);
        config.http.listen.set_port(0);
        config.architect.provision_dir = Some(root);
        Ok(config)
    }
}

impl Provisioner for LocalProvisioner {
    async fn add(&self, order: &Provision) -> Result<(), BoxError> {
        let folder = self.root()?.join(order.node.as_str());
        let settings = folder.join("node.toml");
        let log = folder.join("log");
        fs::create_dir_all(&folder).map_err(|error| format!("cannot make {folder:?}: {error}"))?;
        fs::write(&settings, toml::to_string(&self.settings(order)?)?)?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["node", "--config"]).arg(settings);
        // Their values are in the file, and would override the newcomer's own.
        let overrides = [
            "GREENROOM_NODE_",
            "GREENROOM_CLUSTER_SEEDS",
            "GREENROOM_HTTP_LISTEN",
            "GREENROOM_ARCHITECT_PROVISION_DIR",
        ];
        for (name, _) in std::env::vars_os() {
            if overrides.iter().any(|start| name.to_string_lossy().starts_with(start)) {
                command.env_remove(name);
            }
        }
        // The file has only placeholders for these.
        let Config { cluster, http, .. } = &self.config;
        let accepted = Vec::from_iter(cluster.accepted_secrets.iter().map(|it| it.expose()));
        command.env("GREENROOM_CLUSTER_ACCEPTED_SECRETS", toml::Value::from(accepted).to_string());
        command.envs(cluster.secret.iter().map(|it| ("GREENROOM_CLUSTER_SECRET", it.expose())));
        command.envs(http.token.iter().map(|it| ("GREENROOM_HTTP_TOKEN", it.expose())));
        let child = command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(&log)?)
            .spawn()?;
        let id = child.id();
        let child = Arc::new(Mutex::new(child));
        self.children.lock().insert(order.node.clone(), child.clone());
        fs::write(folder.join("pid"), id.to_string())?;
        if timeout(STARTED_AFTER, ended(&child)).await.is_ok() {
            let said = fs::read_to_string(log).unwrap_or_default();
            return Err(format!("the process ended at once: {:?}", said.trim()).into());
        }
        // Another node may be the one to remove it, and a process that nobody waits for lingers.
        tokio::spawn(async move { ended(&child).await });
        Ok(())
    }

    async fn remove(&self, order: &Provision) -> Result<(), BoxError> {
        if !self.may_remove(&order.node) {
            return Err(format!("{} was not started by this provisioner", order.node).into());
        }
        let own = self.children.lock().remove(&order.node);
        match own {
            Some(child) if timeout(STOP_TIMEOUT, ended(&child)).await.is_err() => {
                child.lock().kill()?
            }
            Some(_) => {}
            None => sleep(STOP_TIMEOUT).await,
        }
        match fs::remove_dir_all(self.root()?.join(order.node.as_str())) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Only names of the architect's making, which are also safe in a path.
    fn may_remove(&self, node: &NodeName) -> bool {
        let suffix = node.as_str().strip_prefix(Provision::NAME_PREFIX);
        suffix.is_some_and(|suffix| suffix.chars().all(|c| c.is_ascii_hexdigit()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_name_that_is_not_of_its_making_is_refused_and_its_folder_stays() {
        let root = tempfile::tempdir().unwrap();
        let mut config = Config::default();
        config.architect.provision_dir = Some(root.path().into());
        let local = LocalProvisioner::new(&config);
        for (name, is_own) in [("mine", false), ("auto-1/../mine", false), ("auto-1", true)] {
            let folder = root.path().join(name);
            fs::create_dir_all(&folder).unwrap();
            let order = Provision { node: name.parse().unwrap(), nodes: 1, seeds: Vec::new() };
            assert_eq!((local.remove(&order).await.is_ok(), folder.exists()), (is_own, !is_own));
        }
    }
}
