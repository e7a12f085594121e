//! What the host's own configuration says of a port: its traffic class, and the cables of its bond.

use std::fs::read_to_string;
use std::path::Path;

/// One queue pair reads at less than the rate of such a port, and takes only one of a routed network's paths.
const FAST_PORT_MEGABITS: u32 = 200_000;
pub(crate) const MOST_QUEUE_PAIRS: u8 = 16;

/// Returns the class that NVIDIA's driver forces on the port, or else the one that the RDMA connection manager uses.
pub(crate) fn traffic_class(sysfs: &Path, device: &str, port: u8) -> Option<u8> {
    let read = |path: String| read_to_string(sysfs.join(path)).ok();
    let forced = read(format!("class/infiniband/{device}/tc/{port}/traffic_class"))
        .and_then(|text| text.lines().next()?.strip_prefix("Global tclass=")?.trim().parse().ok());
    forced.or_else(|| {
        let text = read(format!("kernel/config/rdma_cm/{device}/ports/{port}/default_roce_tos"))?;
        text.trim().parse().ok().filter(|class| *class > 0)
    })
}

/// Returns how many queue pairs fill the port. A queue pair keeps to one cable of a bond.
pub(crate) fn queue_pairs(sysfs: &Path, device: &str, port: u8, gid_index: u8, megabits: u32) -> u8 {
    let read = |path: String| read_to_string(sysfs.join(path)).ok();
    let cables = read(format!("class/infiniband/{device}/ports/{port}/gid_attrs/ndevs/{gid_index}"))
        .and_then(|interface| read(format!("class/net/{}/bonding/slaves", interface.trim())))
        .map_or(1, |members| members.split_whitespace().count().max(1));
    let for_each_cable = if megabits >= FAST_PORT_MEGABITS { 2 } else { 1 };
    (cables * for_each_cable).min(MOST_QUEUE_PAIRS.into()) as u8
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn sysfs(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        root
    }

    #[test]
    fn the_drivers_class_comes_before_the_connection_managers() {
        let root = sysfs(&[
            ("class/infiniband/a/tc/1/traffic_class", "Global tclass=106\n"),
            ("kernel/config/rdma_cm/a/ports/1/default_roce_tos", "96\n"),
            ("class/infiniband/b/tc/1/traffic_class", ""),
            ("kernel/config/rdma_cm/b/ports/1/default_roce_tos", "96\n"),
            ("kernel/config/rdma_cm/c/ports/1/default_roce_tos", "0\n"),
        ]);
        assert_eq!(["a", "b", "c"].map(|it| traffic_class(root.path(), it, 1)), [Some(106), Some(96), None]);
    }

    #[test]
    fn fast_ports_and_bonds_get_more_queue_pairs() {
        let root = sysfs(&[
            ("class/infiniband/bonded/ports/1/gid_attrs/ndevs/3", "bond0\n"),
            ("class/net/bond0/bonding/slaves", "eth0 eth1\n"),
        ]);
        let counts = |device| [100_000, 400_000].map(|rate| queue_pairs(root.path(), device, 1, 3, rate));
        assert_eq!([counts("plain"), counts("bonded")], [[1, 2], [2, 4]]);
    }
}
