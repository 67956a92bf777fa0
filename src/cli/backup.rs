//! `backup` and `restore`.

use std::{io::Write, path::PathBuf};

use bytesize::ByteSize;
use indicatif::ProgressBar;

use super::{
    Failure,
    client::{Client, Options},
    output,
    signals::Signals,
};
use crate::{
    backup::{Archive, PartialArchive},
    config::Config,
    shard::ArchiveError,
};

#[derive(clap::Args)]
pub(super) struct Backup {
    /// The file to write. It gets this name only when it is whole and verified
    file: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub(super) struct Restore {
    /// The backup
    file: PathBuf,
    /// The settings of the new cluster's first node, whose data folder must be empty
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
}

impl From<ArchiveError> for Failure {
    fn from(error: ArchiveError) -> Self {
        Self::failed(error)
    }
}

pub(super) async fn backup(Backup { file, overwrite, options }: Backup) -> Result<(), Failure> {
    let client = Client::new(&options)?;
    let mut signals = Signals::catch()?;
    let mut draft = PartialArchive::new(&file, overwrite).map_err(|error| {
        match file.is_file() && !overwrite {
            true => Failure::failed(format!("{error}, or pass --overwrite")),
            false => error.into(),
        }
    })?;
    let spinner = ProgressBar::new_spinner();
    let written = async {
        let mut download = client.download("/v1/backup").await?;
        let mut bytes = 0;
        while let Some(chunk) = client.next_chunk(&mut download).await? {
            draft.write_all(&chunk).map_err(|error| draft.unwritable(error))?;
            bytes += chunk.len() as u64;
            spinner.set_message(ByteSize(bytes).to_string());
        }
        Ok(())
    };
    let written = tokio::select! {
        biased;
        () = signals.next() => Err(Failure::failed("interrupted; no backup was written")),
        written = written => written,
    };
    spinner.finish_and_clear();
    written?;
    let archive = draft.finish()?;
    output::report(options.json, &archive, &format!("wrote {}", describe(&archive)))
}

pub(super) async fn restore(Restore { file, config, json }: Restore) -> Result<(), Failure> {
    let config = Config::load(config.as_deref())?;
    let archive = Archive::open(file).await?;
    archive.restore(&config).await?;
    output::report(json, &archive, &format!("restored {}", describe(&archive)))?;
    next_steps(&config);
    Ok(())
}

pub(super) fn describe(archive: &Archive) -> String {
    let Archive { file, cluster, dump_of, time_ms, shards, records, bytes, .. } = archive;
    let kind = dump_of.as_ref().map_or("a backup".into(), |node| format!("a dump of node {node}"));
    format!(
        "{file:?}, {kind} of cluster {cluster:?} from {}: {shards} shards, {records} records, {}",
        output::time(*time_ms),
        ByteSize(*bytes)
    )
}

pub(super) fn next_steps(Config { node, .. }: &Config) {
    output::note(&format!(
        "{:?} now holds a new cluster. Start node {} on it, and the other nodes on empty folders, \
         with that node among their seeds.",
        node.data_dir, node.name
    ));
}
