//! The profiles of cluster-config/ load, and start the clusters that they describe.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use greenroom::Config;

use crate::harness::{Cluster, Node, greenroom, until};

fn load(file: &Path) -> Config {
    let output = greenroom(&["config", "check", "--json"]).arg(file).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// A profile is one file, or a folder with one for each node.
fn files(profile: &str) -> Vec<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("cluster-config").join(profile);
    let Ok(entries) = path.read_dir() else { return vec![path] };
    entries.map(|entry| entry.unwrap().path()).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Starts the profile's first `count` nodes as they are, but for their ports.
fn start(profile: &str, count: usize) -> Cluster {
    let files = &files(profile)[..count];
    let configs: Vec<_> = files.iter().map(|file| load(file)).collect();
    let mut nodes: Vec<_> = configs.iter().map(|it| Node::new(it.node.name.as_str())).collect();
    let moved = configs.iter().zip(&nodes).flat_map(|(config, node)| {
        [(config.node.listen, node.peers), (config.http.listen, node.http)]
    });
    let moved: Vec<_> =
        moved.map(|(from, to)| (format!("\"{from}\""), format!("\"{to}\""))).collect();
    for (file, node) in files.iter().zip(&mut nodes) {
        let text = std::fs::read_to_string(file).unwrap();
        let text = moved.iter().fold(text, |text, (from, to)| text.replace(from, to));
        let file = node.folder.path().join("node.toml");
        std::fs::write(&file, text).unwrap();
        let is_ours = |seed: &String| moved.iter().any(|(_, to)| *to == format!("\"{seed}\""));
        assert!(load(&file).cluster.seeds.iter().all(is_ours), "a seed is none of the nodes");
        node.start(&[]);
    }
    let mut cluster = Cluster { nodes };
    cluster.settle();
    cluster
}

#[test]
fn all_profiles_load_and_can_run_side_by_side() {
    let mut ports = BTreeSet::new();
    let mut folders = BTreeSet::new();
    for (profile, count) in [("development.toml", 1), ("staging", 2), ("production", 6)] {
        let configs: Vec<_> = files(profile).iter().map(|file| load(file)).collect();
        let names: BTreeSet<_> = configs.iter().map(|config| &config.node.name).collect();
        assert_eq!((configs.len(), names.len()), (count, count), "{profile}");
        for Config { cluster, node, http, .. } in &configs {
            assert_eq!(*cluster, configs[0].cluster, "{profile}");
            assert!(ports.insert(node.listen) && ports.insert(http.listen), "{node:?}");
            assert!(folders.insert(node.data_dir.clone()), "{node:?}");
        }
    }
}

#[test]
fn development_and_staging_found_their_clusters() {
    assert_eq!(start("development.toml", 1).nodes[0].status().node_count, 1);
    assert_eq!(start("staging", 2).nodes[0].status().shards[0].replicas.len(), 2);
}

#[test]
fn production_keeps_a_replica_of_every_shard_in_each_zone() {
    let cluster = start("production", 6);
    until(|| {
        let status = cluster.nodes[0].status();
        status.shards.iter().try_for_each(|shard| {
            let hosts = status.nodes.iter().filter(|node| shard.replicas.contains(&node.name));
            let zones: BTreeSet<_> = hosts.map(|node| &node.zone).collect();
            (zones.len() == 3).then_some(()).ok_or(format!("{shard:?}"))
        })
    });
}
