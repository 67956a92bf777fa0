//! The provisioners that the configuration alone can choose.

mod command;
mod local;

use std::sync::Arc;

use crate::{
    architect::{AnyProvisioner, ProvisionerKind},
    config::Config,
    env::Env,
};

pub(super) fn configured(config: &Config, env: &dyn Env) -> Option<Arc<dyn AnyProvisioner>> {
    match config.architect.provisioner {
        // A simulated node must start no real process.
        _ if env.is_simulated() => None,
        ProvisionerKind::None => None,
        ProvisionerKind::Command => Some(Arc::new(command::CommandProvisioner::new(config))),
        ProvisionerKind::Local => Some(Arc::new(local::LocalProvisioner::new(config))),
    }
}
