//! Real devices, through a libibverbs that is opened at run time, so that one build runs on any host.
#![allow(unsafe_code)]

mod bindings;
mod chain;
mod context;
mod device;
mod events;
mod queue;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

#[cfg(not(feature = "rdma-sys"))]
use bindings as sys;
pub use chain::WrChain;
pub(crate) use device::open_all;
pub(crate) use queue::repeat_interval;
#[cfg(feature = "rdma-sys")]
use rdma_sys as sys;
use sys::*;

const LIBRARY: &str = "libibverbs.so.1";
const IBV_FORK_DISABLED: c_uint = 0;

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $output:ty)?;)+ $(newer fn $newer:ident($($given:ty),*) -> $result:ty;)+) => {
        struct Library {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $output)?,)+
            $($newer: Option<unsafe extern "C" fn($($given),*) -> $result>,)+
            _loaded: libloading::Library,
        }

        impl Library {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: it is the system's libibverbs, and the signatures are those of its header.
                unsafe {
                    let loaded = libloading::Library::new(LIBRARY)?;
                    Ok(Self {
                        $($name: *loaded.get(stringify!($name).as_bytes())?,)+
                        $($newer: loaded.get(stringify!($newer).as_bytes()).ok().map(|symbol| *symbol),)+
                        _loaded: loaded,
                    })
                }
            }
        }
    };
}

functions! {
    fn ibv_fork_init() -> c_int;
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_get_device_name(*mut ibv_device) -> *const c_char;
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn ibv_get_async_event(*mut ibv_context, *mut events::AsyncEvent) -> c_int;
    fn ibv_ack_async_event(*mut events::AsyncEvent);
    newer fn ibv_is_fork_initialized() -> c_uint;
    newer fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    newer fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
}

/// The error says why there is no RDMA.
fn library() -> Result<&'static Library, String> {
    static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
    let load = || {
        let library =
            Library::load().map_err(|_| format!("{LIBRARY} cannot be loaded; install rdma-core"))?;
        // Before Linux 5.12, a fork would otherwise leave the device with the child's copy of the pages.
        // SAFETY: neither takes an argument.
        unsafe {
            if library.ibv_is_fork_initialized.is_none_or(|status| status() == IBV_FORK_DISABLED) {
                (library.ibv_fork_init)();
            }
        }
        Ok(library)
    };
    LOADED.get_or_init(load).as_ref().map_err(Clone::clone)
}

/// An object of the library, whose calls are all safe from any thread.
struct Handle<T>(NonNull<T>);

// SAFETY: see above.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: see above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of a call that gives null and sets `errno` when it fails.
    fn new(made: *mut T) -> io::Result<Self> {
        NonNull::new(made).map(Self).ok_or_else(io::Error::last_os_error)
    }

    fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Takes the result of a call that gives an error's number.
fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}
