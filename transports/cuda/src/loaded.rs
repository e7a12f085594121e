//! Finds the libcuda that the program has loaded, if it has.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use libloading::os::unix::Library;

use crate::api::Api;

static API: OnceLock<Api> = OnceLock::new();
/// How many libraries had ever been loaded at the last search.
static SEARCHED_AT: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
struct Search {
    loads: u64,
    found: Option<PathBuf>,
}

/// Unless a library has been loaded since the last call, this reads one counter and makes no system call.
pub(crate) fn api() -> Option<&'static Api> {
    if let Some(api) = API.get() {
        return Some(api);
    }
    let mut search = Search::default();
    // SAFETY: `visit` takes its argument for a `Search`.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    if let Some(path) = search.found {
        // SAFETY: the library is loaded already, so none of its code runs, and its name says what it is.
        match unsafe {
            Library::open(Some(&path), libc::RTLD_NOLOAD | libc::RTLD_LAZY).and_then(|it| Api::of(it))
        } {
            Ok(api) => drop(API.set(api)),
            Err(cause) => kvferry_shard::warn_throttled!(
                "GPU memory will not work, because {} is unusable: {cause}; update the NVIDIA driver",
                path.display()
            ),
        }
    }
    SEARCHED_AT.fetch_max(search.loads, SeqCst);
    API.get()
}

/// Stops the walk by returning 1.
unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _size: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader describes a library, and passes on the `Search` that it was given.
    let (library, search) = unsafe { (&*library, &mut *search.cast::<Search>()) };
    search.loads = library.dlpi_adds;
    if search.loads == SEARCHED_AT.load(SeqCst) {
        return 1;
    }
    // SAFETY: every library has a name, which is a C string.
    let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(library.dlpi_name) }.to_bytes()));
    if path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libcuda.so")) {
        search.found = Some(path.to_owned());
    }
    search.found.is_some().into()
}
