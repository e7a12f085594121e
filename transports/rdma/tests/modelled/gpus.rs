//! Modelled GPUs, whose memory the devices can reach in place, and the sysfs of a host with eight of them.
#![allow(unsafe_code, dead_code)]

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::{fs, ops};

use kvferry_memory::*;
use kvferry_rpc::PROGRESS_INTERVAL;
use kvferry_wire::{Error, Range, Result};
use parking_lot::Mutex;
use tempfile::TempDir;

/// The mappings are never freed, so that no other test's memory can take their place.
static ON_GPU: Mutex<Vec<(Arc<Mapping>, Ordinal)>> = Mutex::new(Vec::new());

/// Copies to this memory take long, and are counted when they begin and end.
pub static SLOW: Mutex<(ops::Range<u64>, usize, usize)> = Mutex::new((0..0, 0, 0));

/// Whether the driver exports DMA-BUFs.
pub static EXPORTS: AtomicBool = AtomicBool::new(false);

struct ModelledGpu;

impl DeviceMemory for ModelledGpu {
    fn is_started(&self) -> bool {
        true
    }

    fn area_at(&self, address: u64) -> Area {
        let all = ON_GPU.lock();
        let areas = all
            .iter()
            .map(|(it, gpu)| Area { bytes: it.address()..it.address() + it.length(), gpu: Some(*gpu) });
        let next = areas.clone().map(|area| area.bytes.start).filter(|start| *start > address).min();
        let on_host = Area { bytes: address..next.unwrap_or(u64::MAX), gpu: None };
        areas.clone().find(|area| area.bytes.contains(&address)).unwrap_or(on_host)
    }

    fn describe(&self, gpu: Ordinal) -> Gpu {
        Gpu { bus_id: bus_id(gpu.0 as u8, 0) }
    }

    unsafe fn copy(&self, copy: &DeviceCopy) -> Result<()> {
        let is_sent = copy.direction == Direction::ToHost;
        let (from, to) = if is_sent { (&copy.own, &copy.other) } else { (&copy.other, &copy.own) };
        // SAFETY: the caller's promise, and this GPU's memory is the host's.
        let slice =
            |it: Range| unsafe { std::slice::from_raw_parts_mut(it.address as *mut u8, it.length as usize) };
        let bytes = Vec::from_iter(from.ranges().map(slice)).concat();
        let (mut left, first) = (&bytes[..], to.ranges().next().unwrap().address);
        let is_slow = SLOW.lock().0.contains(&first);
        if is_slow {
            SLOW.lock().1 += 1;
            std::thread::sleep(3 * PROGRESS_INTERVAL);
        }
        to.ranges().for_each(|range| std::io::Read::read_exact(&mut left, slice(range)).unwrap());
        SLOW.lock().2 += usize::from(is_slow);
        Ok(())
    }

    fn record_event(&self, _: Stream) -> Result<Option<Box<dyn Event>>> {
        Ok(None)
    }

    fn export_dma_buf(&self, _: Ordinal, _: Range) -> Result<DmaBuf> {
        if EXPORTS.load(SeqCst) {
            return Ok(DmaBuf { fd: tempfile::tempfile().unwrap().into(), offset: 0 });
        }
        Err(Error::invalid("it is registered by its address"))
    }

    fn lock(&self, _: &Arc<Mapping>, _: ops::Range<u64>, _: Ordinal) -> Result<PageLock> {
        Ok(Box::new(()))
    }
}

pub fn allocate(gpu: u8, bytes: u64) -> Arc<Mapping> {
    install_device_memory(&ModelledGpu);
    notice_devices();
    let memory = Arc::new(Mapping::new(bytes).unwrap());
    ON_GPU.lock().push((memory.clone(), Ordinal(gpu.into())));
    memory
}

/// Function 0 of a switch is its GPU, and 1 its NIC.
pub fn bus_id(switch: u8, function: u8) -> String {
    format!("0fff:a{switch}:0{function}.0")
}

/// Two sockets with four PCIe switches each. Each switch has a GPU and a NIC, as in NVIDIA's DGX H100.
pub struct Sysfs(TempDir);

impl Sysfs {
    pub fn new() -> Self {
        let this = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(this.root().join("bus/pci/devices")).unwrap();
        for (switch, function) in (0..8).flat_map(|switch| [(switch, 0), (switch, 1)]) {
            let (folder, link) =
                (this.device(switch, function), format!("bus/pci/devices/{}", bus_id(switch, function)));
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("numa_node"), format!("{}\n", switch / 4)).unwrap();
            std::os::unix::fs::symlink(folder, this.root().join(link)).unwrap();
        }
        for node in 0..2 {
            this.write(&format!("devices/system/node/node{node}/cpulist"), "0-1023\n");
        }
        this
    }

    pub fn root(&self) -> PathBuf {
        self.0.path().canonicalize().unwrap()
    }

    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.root().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    pub fn nic(&self, switch: u8) -> PathBuf {
        self.device(switch, 1)
    }

    fn device(&self, n: u8, function: u8) -> PathBuf {
        let bridges = format!("pci0fff:{n}0/0fff:{n}0:01.0/0fff:{n}1:00.0/0fff:{n}2:0{function}.0");
        self.root().join("devices").join(bridges).join(bus_id(n, function))
    }
}
