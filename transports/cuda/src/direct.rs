//! Prepares GPU memory for a NIC's direct access.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};

use kvferry_memory::DmaBuf;
use kvferry_wire::limits::end_of;
use kvferry_wire::{Error, Range, Result};

use crate::context::Context;
use crate::pointer::area_at;

const SYNC_MEMOPS: c_int = 6;
const DMA_BUF_SUPPORTED: c_int = 124;
const AS_DMA_BUF: c_int = 1;

pub(crate) fn export(context: &Context, range: Range) -> Result<DmaBuf> {
    // SAFETY: it reads a constant of the system.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let (offset, end) = (range.address % page_bytes, end_of(range.address, range.length)?);
    let start = range.address - offset;
    let bytes = (end_of(end, page_bytes - 1)? - start) / page_bytes * page_bytes;
    context.within(|| {
        synchronize_memory_operations(context, range.address, end);
        let export_range =
            context.api.export_range.filter(|_| context.api.has(context.gpu, DMA_BUF_SUPPORTED)).ok_or_else(
                || {
                    let cause =
                        "it needs CUDA 11.7, Linux 5.12, NVIDIA's open kernel modules and a data-centre GPU";
                    Error::system(&format!("export memory of GPU {} as a DMA-BUF", context.gpu.0), cause)
                },
            )?;
        let mut fd = -1;
        // SAFETY: for this kind of handle it writes one descriptor.
        let status = unsafe { export_range(&mut fd, start, bytes as usize, AS_DMA_BUF, 0) };
        context.check(status, "export a DMA-BUF from")?;
        // SAFETY: the descriptor is new and ours.
        Ok(DmaBuf { fd: unsafe { OwnedFd::from_raw_fd(fd) }, offset })
    })
}

/// Without this, the program's `cudaMemcpy` may return before its bytes are where a NIC would read them.
fn synchronize_memory_operations(context: &Context, mut at: u64, end: u64) {
    while at < end {
        let area = area_at(context.api, at);
        if area.gpu.is_none() {
            return;
        }
        // SAFETY: the attribute is a flag. Memory from `cuMemCreate` lacks it, so a refusal is no error.
        let _ = unsafe { (context.api.set_pointer_attribute)(&1, SYNC_MEMOPS, at) };
        at = area.bytes.end;
    }
}
