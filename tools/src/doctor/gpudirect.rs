//! Which RDMA ports each GPU gets, and the host's settings that keep a NIC from a GPU's memory. It reads only sysfs
//! and procfs, so it does not start NVIDIA's driver.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use kvferry_memory::Ordinal;
use kvferry_rdma::GpuPorts;

use super::finding::{Check, Finding};

const NVIDIA: &str = "0x10de";
/// VGA and 3D controllers.
const GPU_CLASSES: [&str; 2] = ["0x0300", "0x0302"];
const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
const ACS_CAPABILITY: u32 = 0x000d;
/// P2P Request Redirect and P2P Completion Redirect, in the ACS control register.
const ACS_REDIRECTS: u32 = 1 << 2 | 1 << 3;

/// `root` is the root of the file system, and `nics` are the PCI folders of the RDMA devices in use.
pub(super) fn examine(
    root: &Path,
    nics: &[PathBuf],
    ports_of: impl Fn(&str, Ordinal) -> GpuPorts,
) -> Vec<Finding> {
    let gpus = gpus(root);
    if gpus.is_empty() {
        return Vec::new();
    }
    let placed = gpus.iter().zip(0..).map(|(gpu, number)| {
        let bus_id = name_of(gpu);
        placement(&bus_id, ports_of(&bus_id, Ordinal(number)))
    });
    placed.chain([modules(root), iommu(gpus.iter().chain(nics))]).chain(acs(&gpus, nics)).collect()
}

fn text(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn name_of(folder: &Path) -> String {
    folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Returns their folders, in the order of their bus IDs.
fn gpus(root: &Path) -> Vec<PathBuf> {
    let devices = fs::read_dir(root.join("sys/bus/pci/devices")).into_iter().flatten().flatten();
    let is_gpu = |folder: &PathBuf| {
        text(folder.join("vendor")) == NVIDIA
            && GPU_CLASSES.iter().any(|it| text(folder.join("class")).starts_with(it))
    };
    let gpus = BTreeSet::from_iter(devices.map(|entry| entry.path()).filter(is_gpu));
    gpus.iter().filter_map(|folder| folder.canonicalize().ok()).collect()
}

fn placement(bus_id: &str, GpuPorts { names, are_near }: GpuPorts) -> Finding {
    let message = format!(
        "GPU {bus_id} uses {}",
        if names.is_empty() { "no port".to_owned() } else { names.join(", ") }
    );
    if are_near {
        return Check::Rdma.ok(message);
    }
    Check::Rdma.warning(
        format!("{message}, and shares a PCIe switch with no port in use, so GPUDirect may be slow"),
        "use the device beside it in `nvidia-smi topo -m`; in a VM, give the topology in MC_CUSTOM_TOPO_JSON",
    )
}

fn modules(root: &Path) -> Finding {
    let is_open = text(root.join("proc/driver/nvidia/version")).contains("Open Kernel Module");
    let has_peermem =
        ["nvidia_peermem", "nv_peer_mem"].iter().any(|it| root.join("sys/module").join(it).exists());
    Check::Rdma.ok(match (is_open, has_peermem) {
        (true, true) => "GPUDirect has both DMA-BUF and nvidia-peermem",
        (true, false) => "GPUDirect has DMA-BUF, by NVIDIA's open kernel modules",
        (false, true) => "GPUDirect has nvidia-peermem, but no DMA-BUF, which VMM allocations need",
        (false, false) => {
            return Check::Rdma.warning(
                "GPUDirect has neither NVIDIA's open kernel modules nor nvidia-peermem, so GPU memory is staged",
                "install the open kernel modules, or run `modprobe nvidia-peermem`",
            );
        }
    })
}

fn iommu<'a>(mut devices: impl Iterator<Item = &'a PathBuf>) -> Finding {
    match devices.find(|device| text(device.join("iommu_group/type")).starts_with("DMA")) {
        Some(device) => Check::Rdma.warning(
            format!(
                "the IOMMU translates the addresses of {}, which can break or slow GPUDirect",
                name_of(device)
            ),
            "on bare metal, boot with `iommu=pt`",
        ),
        None => Check::Rdma.ok("no IOMMU translates the addresses of the GPUs or the RDMA devices"),
    }
}

/// Examines the ports of the switches that have both a GPU and a NIC. Traffic between any others crosses the CPU anyway.
fn acs(gpus: &[PathBuf], nics: &[PathBuf]) -> Option<Finding> {
    let mut bridges = BTreeSet::new();
    for (gpu, nic) in gpus.iter().flat_map(|gpu| nics.iter().map(move |nic| (gpu, nic))) {
        let shared =
            gpu.ancestors().find(|above| nic.starts_with(above)).filter(|it| it.join("config").exists());
        if let Some(shared) = shared {
            bridges.extend(
                [gpu, nic].iter().flat_map(|end| end.ancestors().skip(1).take_while(|it| *it != shared)),
            );
        }
    }
    let configs = Vec::from_iter(
        bridges.iter().map(|it| (name_of(it), fs::read(it.join("config")).unwrap_or_default())),
    );
    let redirecting =
        Vec::from_iter(configs.iter().filter(|(_, config)| redirects(config)).map(|(name, _)| &**name));
    if !redirecting.is_empty() {
        return Some(Check::Rdma.warning(
            format!("ACS sends GPUDirect traffic through the CPU at {}", redirecting.join(", ")),
            "on bare metal, turn ACS off in the BIOS, or run `setpci -s BRIDGE ECAP_ACS+0x6.w=0000` for each",
        ));
    }
    // Without privilege, the kernel gives only the first 64 bytes.
    let is_readable = configs.iter().all(|(_, config)| config.len() > FIRST_EXTENDED_CAPABILITY);
    (!configs.is_empty()).then(|| match is_readable {
        true => Check::Rdma.ok("ACS redirects no traffic between the GPUs and their ports"),
        false => Check::Rdma.ok("ACS is not checked, since only root can read it"),
    })
}

/// Follows the list of extended capabilities in a bridge's configuration space.
fn redirects(config: &[u8]) -> bool {
    let word = |at: usize| Some(u32::from_le_bytes(config.get(at..at + 4)?.try_into().ok()?));
    let next =
        |at: &usize| Some((word(*at)? >> 20) as usize & !3).filter(|next| *next >= FIRST_EXTENDED_CAPABILITY);
    // The limit ends a list that loops.
    let mut places = std::iter::successors(Some(FIRST_EXTENDED_CAPABILITY), next).take(config.len() / 4);
    let acs = places.find(|at| word(*at).is_some_and(|header| header & 0xffff == ACS_CAPABILITY));
    acs.and_then(|at| word(at + 4)).is_some_and(|registers| registers >> 16 & ACS_REDIRECTS != 0)
}

#[cfg(test)]
mod tests {
    use super::super::finding::Level;
    use super::*;

    const SWITCH: &str = "sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0";
    const GPU: &str = "0000:12:00.0/0000:13:00.0";

    /// One switch with a GPU and a NIC. Returns the warnings, and everything that is said.
    fn examined(acs_control: u8, files: &[(&str, &str)]) -> (usize, String) {
        let root = tempfile::tempdir().unwrap();
        let root = root.path().canonicalize().unwrap();
        let write = |path: PathBuf, bytes: &[u8]| {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        };
        let mut config = vec![0; 4096];
        config[0x100..0x104].copy_from_slice(&(0x148u32 << 20 | 1).to_le_bytes());
        config[0x148..0x150].copy_from_slice(&[0x0d, 0, 1, 0, 0x5f, 0, acs_control, 0]);
        let (switch, gpu) = (root.join(SWITCH), root.join(SWITCH).join(GPU));
        for bridge in ["", "0000:12:00.0", "0000:12:01.0"] {
            write(switch.join(bridge).join("config"), &config);
        }
        write(gpu.join("vendor"), b"0x10de\n");
        write(gpu.join("class"), b"0x030200\n");
        files.iter().for_each(|(name, text)| write(root.join(name), text.as_bytes()));
        fs::create_dir_all(root.join("sys/bus/pci/devices")).unwrap();
        std::os::unix::fs::symlink(&gpu, root.join("sys/bus/pci/devices/0000:13:00.0")).unwrap();
        let ports = |_: &str, _| GpuPorts { names: vec!["mlx5_0".to_owned()], are_near: true };
        let findings = examine(&root, &[switch.join("0000:12:01.0/0000:14:00.0")], ports);
        let warnings = findings.iter().filter(|finding| finding.level == Level::Warning).count();
        (warnings, Vec::from_iter(findings.iter().map(|finding| &*finding.message)).join("\n"))
    }

    #[test]
    fn a_host_that_is_set_up_well_gets_no_warning() {
        let (warnings, said) = examined(0, &[("sys/module/nvidia_peermem/version", "580")]);
        assert_eq!(warnings, 0, "{said}");
        assert!(said.contains("GPU 0000:13:00.0 uses mlx5_0") && said.contains("ACS redirects no"), "{said}");
    }

    #[test]
    fn acs_the_iommu_and_missing_modules_are_each_named() {
        let (warnings, said) = examined(0x1d, &[(&format!("{SWITCH}/{GPU}/iommu_group/type"), "DMA-FQ\n")]);
        assert_eq!(warnings, 3, "{said}");
        for cause in ["CPU at 0000:12:00.0, 0000:12:01.0", "addresses of 0000:13:00.0", "nor nvidia-peermem"]
        {
            assert!(said.contains(cause), "{said}");
        }
    }
}
