//! How much more memory this process can use before the kernel kills something.

use std::fs::read_to_string;
use std::path::Path;

use kvferry_wire::limits::{GIB, KIB};

/// The least that the machine and each enclosing cgroup has to spare. `root` is `/` outside tests.
pub fn spare_bytes(root: &Path) -> u64 {
    let meminfo = read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let machine = field(&meminfo, "MemTotal:").zip(field(&meminfo, "MemAvailable:"));
    let mut least = machine.map_or(u64::MAX, |(total, available)| spare(total * KIB, available * KIB));
    for line in read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (mount, files) = match line.split(':').nth(1) {
            Some("") => ("sys/fs/cgroup", ["memory.max", "memory.current", "inactive_file"]),
            Some("memory") => (
                "sys/fs/cgroup/memory",
                ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
            ),
            _ => continue,
        };
        let group = Path::new(line.splitn(3, ':').nth(2).unwrap_or_default().trim_start_matches('/'));
        let limits = group.ancestors().filter_map(|group| spare_in(&root.join(mount).join(group), files));
        least = limits.fold(least, u64::min);
    }
    least
}

fn spare_in(group: &Path, [limit, usage, reclaimable]: [&str; 3]) -> Option<u64> {
    let number = |file| read_to_string(group.join(file)).ok()?.trim().parse::<u64>().ok();
    let (limit, usage) = (number(limit)?, number(usage)?);
    let statistics = read_to_string(group.join("memory.stat")).unwrap_or_default();
    let used = usage.saturating_sub(field(&statistics, reclaimable).unwrap_or(0));
    Some(spare(limit, limit.saturating_sub(used)))
}

/// Leaves a margin for the program that the pool lives in.
fn spare(total: u64, available: u64) -> u64 {
    available.saturating_sub((total / 16).min(4 * GIB))
}

fn field(text: &str, name: &str) -> Option<u64> {
    let mut words =
        text.lines().map(str::split_whitespace).find(|words| words.clone().next() == Some(name))?;
    words.nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn spare_with(files: &[(&str, String)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        let meminfo = ("proc/meminfo", "MemTotal: 134217728 kB\nMemAvailable: 67108864 kB\n".to_owned());
        for (name, text) in files.iter().chain([&meminfo]) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        spare_bytes(root.path())
    }

    #[test]
    fn without_a_cgroup_the_machine_is_the_limit() {
        assert_eq!(spare_with(&[]), 60 * GIB);
    }

    #[test]
    fn a_parent_cgroup_counts_and_its_page_cache_is_spare() {
        let files = [
            ("proc/self/cgroup", "0::/pod/container\n".to_owned()),
            ("sys/fs/cgroup/pod/container/memory.max", "max\n".to_owned()),
            ("sys/fs/cgroup/pod/memory.max", (16 * GIB).to_string()),
            ("sys/fs/cgroup/pod/memory.current", (10 * GIB).to_string()),
            ("sys/fs/cgroup/pod/memory.stat", format!("anon 1\ninactive_file {}\n", 2 * GIB)),
        ];
        assert_eq!(spare_with(&files), 7 * GIB);
    }

    #[test]
    fn a_version_1_container_sees_its_cgroup_as_the_root() {
        let files = [
            ("proc/self/cgroup", "5:devices:/\n4:memory:/docker/abc\n".to_owned()),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", (16 * GIB).to_string()),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", (12 * GIB).to_string()),
        ];
        assert_eq!(spare_with(&files), 3 * GIB);
    }
}
