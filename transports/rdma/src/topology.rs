//! How far memory is from a device, by the host's PCI tree and NUMA nodes.

use std::fs;
use std::path::{Path, PathBuf};

/// A distance counts steps between a GPU and a device in units of this, so the sum for a rail's two ends ranks by the
/// GPUs first.
pub(crate) const GPU_STEP: u8 = 8;
/// The distance to a part of an interleaved pool on another NUMA node. Each port has its own part to serve, so a far one
/// is used only if there is no other. Other host memory on another node is at 1, which only counts against a port.
pub(crate) const POOL_STEP: u8 = 4;
/// The port has no key to the memory.
pub(crate) const OUT_OF_REACH: u8 = u8::MAX;

#[derive(Clone, Debug, Default)]
pub(crate) struct Place {
    /// Its folder, whose path names each bridge above it.
    pci: Option<PathBuf>,
    pub(crate) numa: Option<u32>,
}

impl Place {
    pub(crate) fn of_device(folder: Option<PathBuf>) -> Self {
        let numa = |folder: &PathBuf| fs::read_to_string(folder.join("numa_node")).ok()?.trim().parse().ok();
        Self { numa: folder.as_ref().and_then(numa), pci: folder }
    }

    pub(crate) fn of_gpu(sysfs: &Path, bus_id: &str) -> Self {
        Self::of_device(sysfs.join("bus/pci/devices").join(bus_id).canonicalize().ok())
    }

    /// Where a page of host memory is. It has none where the kernel will not say.
    #[allow(unsafe_code)]
    pub(crate) fn of_page(address: u64) -> Self {
        const NODE_OF_ADDRESS: libc::c_ulong = 1 | 2;
        let (mut node, none): (libc::c_int, libc::c_ulong) = (-1, 0);
        // SAFETY: it only writes `node`.
        unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut node, none, none, address, NODE_OF_ADDRESS)
        };
        Self { pci: None, numa: node.try_into().ok() }
    }

    pub(crate) fn host_distance(&self, nic: &Self) -> u8 {
        self.numa.zip(nic.numa).is_some_and(|(here, there)| here != there).into()
    }

    /// In steps: behind the same switch, behind a switch above that, on the same NUMA node, or elsewhere.
    pub(crate) fn gpu_distance(&self, nic: &Self) -> u8 {
        let steps = match (&self.pci, &nic.pci) {
            (Some(gpu), Some(nic)) => {
                let is_bridge = |folder: &&Path| {
                    folder.file_name().is_some_and(|name| name.len() == "0000:00:00.0".len())
                };
                let shared =
                    gpu.ancestors().skip(1).take_while(is_bridge).position(|bridge| nic.starts_with(bridge));
                shared.map(|levels| u8::from(levels > 1))
            }
            _ => None,
        };
        GPU_STEP * steps.unwrap_or(2 + self.host_distance(nic))
    }
}

/// The greatest distance at which a port is used for a GPU: that of the nearest, or within one tree of PCIe switches.
/// Beyond that, GPUDirect crosses the CPU, which is slower than staging or does not work.
pub(crate) fn gpu_reach(distances: &[u8]) -> u8 {
    distances.iter().copied().min().unwrap_or(0).clamp(GPU_STEP, OUT_OF_REACH - 1)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Two sockets. Each has two root ports, each of those two switches, and each switch a GPU and a NIC.
    fn host(sysfs: &Path, has_switches: bool) -> (Vec<Place>, Vec<Place>) {
        fs::create_dir_all(sysfs.join("bus/pci/devices")).unwrap();
        let device = |n: u32, function: u32| {
            let (root, id) = (0x10 * (n / 2 + 1), format!("0000:{:02x}:00.0", 0xa0 + 2 * n + function));
            let bridges = match has_switches {
                true => format!(
                    "0000:{root:02x}:01.0/0000:{:02x}:00.0/0000:{:02x}:0{}.0/0000:6{n}:00.0/0000:7{n}:0{function}.0",
                    root + 1,
                    root + 2,
                    n % 2
                ),
                false => format!("0000:{root:02x}:0{}.0", 2 * (n % 2) + function),
            };
            let folder = sysfs.join(format!("devices/pci0000:{root:02x}/{bridges}/{id}"));
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("numa_node"), format!("{}\n", n / 4)).unwrap();
            symlink(&folder, sysfs.join("bus/pci/devices").join(&id)).unwrap();
            Place::of_gpu(sysfs, &id)
        };
        (0..8).map(|n| (device(n, 0), device(n, 1))).unzip()
    }

    fn steps(gpu: &Place, nics: &[Place]) -> Vec<u8> {
        nics.iter().map(|nic| gpu.gpu_distance(nic) / GPU_STEP).collect()
    }

    #[test]
    fn each_of_eight_gpus_is_nearest_to_the_nic_on_its_switch() {
        let sysfs = tempfile::tempdir().unwrap();
        let (gpus, nics) = host(sysfs.path(), true);
        assert_eq!(steps(&gpus[0], &nics), [0, 1, 2, 2, 3, 3, 3, 3]);
        assert_eq!(steps(&gpus[3], &nics), [2, 2, 1, 0, 3, 3, 3, 3]);
        assert_eq!(steps(&gpus[6], &nics), [3, 3, 3, 3, 2, 2, 0, 1]);
    }

    #[test]
    fn without_switches_the_numa_node_decides() {
        let sysfs = tempfile::tempdir().unwrap();
        let (gpus, nics) = host(sysfs.path(), false);
        assert_eq!(steps(&gpus[5], &nics), [3, 3, 3, 3, 2, 2, 2, 2]);
        let memory = Place { pci: None, numa: Some(1) };
        let distances: Vec<_> = nics.iter().map(|nic| memory.host_distance(nic)).collect();
        assert_eq!(distances, [1, 1, 1, 1, 0, 0, 0, 0]);
    }

    #[test]
    fn what_sysfs_does_not_know_is_equally_far_from_all() {
        let sysfs = tempfile::tempdir().unwrap();
        let (_, nics) = host(sysfs.path(), true);
        assert_eq!(steps(&Place::of_gpu(sysfs.path(), "0000:ff:00.0"), &nics), [2; 8]);
        assert!(nics.iter().all(|nic| Place::default().host_distance(nic) == 0));
    }
}
