//! `recover`: the way back from the loss of a majority.

use std::path::PathBuf;

use serde_json::json;

use super::{Failure, backup, output};
use crate::{
    backup::{Archive, Recovery},
    config::Config,
};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// First, for each surviving node: write its data to a file. The node must be stopped
    Dump {
        /// Its data folder, which is not changed
        folder: PathBuf,
        /// The file to write. A copy of the folder is kept beside it meanwhile
        file: PathBuf,
        /// Print JSON, for programs
        #[arg(long)]
        json: bool,
    },
    /// Then, once: found a new cluster on the newest copy of each shard
    Rebuild {
        /// Every survivor's dump, and the latest backup if there is one
        #[arg(required = true)]
        files: Vec<PathBuf>,
        /// The settings of the new cluster's first node, whose data folder must be empty
        #[arg(short, long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Do it, and accept the losses. Without this, only the plan is shown
        #[arg(long)]
        yes: bool,
        /// Print JSON, for programs
        #[arg(long)]
        json: bool,
    },
}

pub(super) async fn run(command: Command) -> Result<(), Failure> {
    let (files, config, yes, json) = match command {
        Command::Dump { folder, file, json } => {
            let dump = Archive::dump(folder, file).await?;
            return output::report(json, &dump, &dumped(&dump));
        }
        Command::Rebuild { files, config, yes, json } => (files, config, yes, json),
    };
    let config = Config::load(config.as_deref())?;
    let mut archives = Vec::new();
    for file in files {
        archives.push(Archive::open(file).await?);
    }
    let recovery = Recovery::plan(archives)?;
    let shown = output::report(json, &as_json(&recovery), &plan(&recovery));
    // A reader that has had enough must not make it look as if the work was done.
    shown.or_else(|it| if matches!(it, Failure::OutputClosed) { Ok(()) } else { Err(it) })?;
    if !yes {
        Recovery::check(&config).await?;
        let folder = &config.node.data_dir;
        return Err(Failure::Usage(format!(
            "nothing was written; pass --yes to found this cluster in {folder:?}"
        )));
    }
    recovery.run(&config).await?;
    backup::next_steps(&config);
    Ok(())
}

fn dumped(dump: &Archive) -> String {
    let mut lines = vec![format!("wrote {}", backup::describe(dump))];
    lines.extend(dump.damage.iter().map(|finding| format!("damage: {finding}")));
    if !dump.damaged_shards.is_empty() {
        let shards = list(&dump.damaged_shards);
        lines.push(format!("shards whose records may be missing or outdated: {shards}"));
    }
    lines.join("\n")
}

fn as_json(recovery: &Recovery) -> serde_json::Value {
    let source = |(archive, shards)| json!({ "archive": archive, "taken": shards });
    json!({
        "sources": recovery.sources().map(source).collect::<Vec<_>>(),
        "lost_shards": recovery.lost_shards(),
        "damaged_shards": recovery.damaged_shards(),
        "outdated_shards": recovery.outdated_shards(),
        "lost_nodes": recovery.lost_nodes(),
    })
}

fn plan(recovery: &Recovery) -> String {
    let mut lines = Vec::new();
    for (archive, shards) in recovery.sources() {
        lines.push(format!("take {} shards from {}", shards.len(), backup::describe(archive)));
        lines.extend(archive.damage.iter().map(|finding| format!("  damage: {finding}")));
    }
    lines.push(match &recovery.lost_shards()[..] {
        [] => "every shard has a surviving copy".into(),
        lost => format!("shards with no surviving replica, which will be EMPTY: {}", list(lost)),
    });
    if let damaged @ [_, ..] = &recovery.damaged_shards()[..] {
        let shards = list(damaged);
        lines.push(format!("shards with only a DAMAGED copy, which may lack records: {shards}"));
    }
    if let outdated @ [_, ..] = &recovery.outdated_shards()[..] {
        lines.push(format!(
            "shards taken from an OLDER copy, because the newest is damaged: {}; to take that one, \
             leave the older files out",
            list(outdated)
        ));
    }
    if let lost @ [_, ..] = &recovery.lost_nodes()[..] {
        lines.push(format!(
            "nodes without a dump: {}; writes that only they had are lost",
            list(lost)
        ));
    }
    lines.push(
        "shards may be from different moments, so recent messages between entities may be lost or \
         take effect twice"
            .into(),
    );
    lines.push("the new cluster has a new id, and admits no node on its old data folder".into());
    lines.join("\n")
}

fn list(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
