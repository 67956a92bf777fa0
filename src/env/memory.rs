//! The memory that Linux has left for this process.

use std::{fs::read_to_string, path::Path};

/// The names that one version of control groups uses.
struct CgroupVersion {
    /// As `/proc/self/cgroup` lists it.
    controller: &'static str,
    mount: &'static str,
    /// The lowest counts. Above `memory.high` a process is not ended, but all but stopped.
    limits: &'static [&'static str],
    usage: &'static str,
    /// Cached files, which count as used and are dropped when memory is short.
    cached: [&'static str; 2],
    /// Those of them that a process has mapped, and so counts as its own.
    mapped: &'static str,
}

const VERSIONS: [CgroupVersion; 2] = [
    CgroupVersion {
        controller: "",
        mount: "sys/fs/cgroup",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        cached: ["inactive_file", "active_file"],
        mapped: "file_mapped",
    },
    CgroupVersion {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        cached: ["total_inactive_file", "total_active_file"],
        mapped: "total_mapped_file",
    },
];

/// The least that the machine, the process's control group and that group's ancestors have left.
pub(super) fn spare_bytes(root: &Path) -> Option<u64> {
    let meminfo = read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let machine = field(&meminfo, "MemAvailable:").map(|kib| kib * 1024);
    let groups = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let of_groups = VERSIONS.iter().filter_map(|version| {
        let path = groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|it| it == version.controller).then_some(path)
        })?;
        // A container may see its own group at the mount, under the host's name for it.
        let folders = Path::new(path.trim_start_matches('/')).ancestors();
        folders.filter_map(|it| version.spare_in(&root.join(version.mount).join(it))).min()
    });
    of_groups.chain(machine).min()
}

impl CgroupVersion {
    fn spare_in(&self, folder: &Path) -> Option<u64> {
        let number =
            |file: &str| read_to_string(folder.join(file)).ok()?.trim().parse::<u64>().ok();
        // Version 1 writes "no limit" as a huge number, and version 2 as a word.
        let limit = self.limits.iter().filter_map(|file| number(file)).min();
        let limit = limit.filter(|&limit| limit < 1 << 60)?;
        let stat = read_to_string(folder.join("memory.stat")).unwrap_or_default();
        let cached: u64 = self.cached.iter().filter_map(|name| field(&stat, name)).sum();
        let droppable = cached.saturating_sub(field(&stat, self.mapped).unwrap_or(0));
        Some(limit.saturating_sub(number(self.usage)?.saturating_sub(droppable)))
    }
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|word| *word == name).and_then(|_| words.next()?.parse().ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spare(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let file = root.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        spare_bytes(root.path())
    }

    const MACHINE: (&str, &str) = ("proc/meminfo", "MemTotal: 64 kB\nMemAvailable:  8 kB\n");

    #[test]
    fn without_a_limit_the_machine_decides_and_elsewhere_nothing_is_known() {
        let group = ("proc/self/cgroup", "0::/\n");
        assert_eq!(spare(&[MACHINE, group, ("sys/fs/cgroup/memory.max", "max\n")]), Some(8192));
        assert_eq!(spare(&[]), None);
    }

    #[test]
    fn the_limit_of_a_groups_ancestor_counts_and_cached_files_do_not() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "1000\n"),
            ("sys/fs/cgroup/pod/memory.current", "900\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 600\ninactive_file 300\n"),
        ];
        assert_eq!(spare(&files), Some(400));
    }

    #[test]
    fn a_group_that_is_full_of_much_read_files_has_room_up_to_where_it_is_throttled() {
        let second = [
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "1000\n"),
            ("sys/fs/cgroup/memory.high", "900\n"),
            ("sys/fs/cgroup/memory.current", "890\n"),
            ("sys/fs/cgroup/memory.stat", "file_mapped 50\ninactive_file 20\nactive_file 600\n"),
        ];
        assert_eq!(spare(&second), Some(580));
        let stat = "total_mapped_file 50\ntotal_inactive_file 20\ntotal_active_file 600\n";
        let first = [
            ("proc/self/cgroup", "4:memory:/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "890\n"),
            ("sys/fs/cgroup/memory/memory.stat", stat),
        ];
        assert_eq!(spare(&first), Some(580));
    }

    #[test]
    fn a_container_on_the_first_version_finds_its_limit_at_the_mount() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "5:cpu,cpuacct:/x\n4:memory:/docker/1f\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "750\n"),
        ];
        assert_eq!(spare(&files), Some(250));
    }
}
