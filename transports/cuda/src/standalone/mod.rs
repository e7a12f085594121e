//! CUDA for kvferry's own commands, which have no inference server to start the driver or to allocate memory.
//!
//! The library never calls this. A context that it makes lasts until the process ends.
#![allow(unsafe_code)]

mod memory;

use std::ffi::{CStr, c_uint};
use std::fmt;

use kvferry_memory::{ByteSize, Direction, Ordinal};
use kvferry_wire::{Error, Result};
use libloading::os::unix::Library;

pub use self::memory::{GpuMemory, LockedMemory};
use crate::api::{Api, Status};
use crate::context::Context;
pub use crate::meters::copied_bytes;
pub use crate::settings::{BATCH_VARIABLE, IPC_VARIABLE, KERNEL_VARIABLE, LOCK_VARIABLE, is_on};
use crate::{loaded, setup};

/// NVIDIA's driver, loaded and not yet started.
pub struct Driver {
    init: unsafe extern "C" fn(c_uint) -> Status,
}

impl Driver {
    /// It touches no GPU.
    pub fn load() -> Result<Self> {
        let missing = |cause| Error::system("load NVIDIA's driver", cause);
        // SAFETY: a library of this name is the CUDA driver.
        let library = unsafe { Library::new("libcuda.so.1") }.map_err(missing)?;
        // SAFETY: the type is that of `cuda.h`, and the library is never unloaded.
        let init = *unsafe { library.get(b"cuInit") }.map_err(missing)?;
        std::mem::forget(library);
        Ok(Self { init })
    }

    /// Starts the driver, and returns the GPUs that this process may use. It makes no context.
    pub fn gpus(&self) -> Result<Vec<Gpu>> {
        // SAFETY: it takes no pointer.
        let status = unsafe { (self.init)(0) };
        if [Status::NO_DEVICE, Status::STUB_LIBRARY].contains(&status) {
            return Ok(Vec::new());
        }
        let api = loaded::api().ok_or_else(|| Error::system("use NVIDIA's driver", "it is too old"))?;
        api.try_to(status, "start NVIDIA's driver")?;
        (0..api.device_count().unwrap_or(0)).map(|number| Gpu::new(api, Ordinal(number))).collect()
    }
}

/// It is displayed with its number, its name and its bus id.
pub struct Gpu {
    api: &'static Api,
    ordinal: Ordinal,
    name: String,
    bus_id: String,
}

impl Gpu {
    fn new(api: &'static Api, ordinal: Ordinal) -> Result<Self> {
        let mut name = [0u8; 256];
        // SAFETY: it writes no more than the length given, which leaves the last zero.
        let status = unsafe { (api.get_name)(name.as_mut_ptr().cast(), 255, api.device(ordinal)?) };
        api.check(status, "get the name of", ordinal)?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { api, ordinal, name, bus_id: api.bus_id(ordinal)? })
    }

    pub fn number(&self) -> u32 {
        self.ordinal.0
    }

    pub fn bus_id(&self) -> String {
        self.bus_id.clone()
    }

    /// Whether this GPU can read the other's memory.
    pub fn has_peer_access(&self, other: &Self) -> Result<bool> {
        let (api, mut has_access) = (self.api, 0);
        let (own, other) = (api.device(self.ordinal)?, api.device(other.ordinal)?);
        // SAFETY: it only writes the answer.
        let status = unsafe { (api.can_access_peer)(&mut has_access, own, other) };
        api.check(status, "find the peers of", self.ordinal).map(|()| has_access != 0)
    }

    /// Sets up the copy kernel, unless that has been done, and waits for the outcome.
    pub fn wait_for_kernel(&self) -> Result<Crossovers> {
        let context = self.context()?;
        setup::start(context);
        let kernel = context.kernel.wait().as_ref().map_err(Error::clone)?;
        let directions = [Direction::ToHost, Direction::ToDevice, Direction::FromPeer];
        let [to_host_bytes, to_gpu_bytes, between_gpus_bytes] =
            directions.map(|it| kernel.crossover_bytes(it));
        Ok(Crossovers { to_host_bytes, to_gpu_bytes, between_gpus_bytes })
    }

    fn context(&self) -> Result<&'static Context> {
        Context::of(self.api, self.ordinal)
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({}, {})", self.ordinal.0, self.name, self.bus_id)
    }
}

/// Smaller pieces take the kernel, and the others the copy engines.
pub struct Crossovers {
    pub to_host_bytes: u64,
    pub to_gpu_bytes: u64,
    pub between_gpus_bytes: u64,
}

impl fmt::Display for Crossovers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [to_host, to_gpu, between] =
            [self.to_host_bytes, self.to_gpu_bytes, self.between_gpus_bytes].map(ByteSize);
        write!(f, "pieces under {to_host} to the host, {to_gpu} from the host and {between} between GPUs")
    }
}
