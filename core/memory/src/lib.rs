//! The three kinds of memory that kvferry moves bytes in and out of.
//!
//! - [`Buffers`] are a caller's, lent for one call. They are a list of pieces, or blocks of a [`PagedMemory`].
//! - [`Regions`] are a program's, registered so that peers can address them.
//! - A [`Pool`] is a node's own, cut into values by an [`Allocator`]. A client on its host has a [`PoolView`].
//!   A pool in a named file outlasts its process, and a [`PoolIndex`] then says what it holds.
//!
//! Each hands out pieces that borrow from a guard, so memory cannot be released or reused while a
//! transfer still has a piece of it.
//!
//! Buffers and regions may be on a GPU. A [`DeviceMemory`] tells that by the address and runs each [`DeviceCopy`].
//! Where the GPU cannot reach the other side, a [`Pipeline`] overlaps its copies with the rest of the transfer. A call
//! first waits for the [`Streams`] on which the program has queued work on its buffers.

mod access;
mod allocator;
mod buffers;
mod copy_batch;
mod copy_job;
mod cpu_copy;
mod device;
mod gather;
mod headroom;
mod host_copy;
mod layout;
mod locate;
mod mapping;
mod memfd;
mod numa;
mod packing_buffer;
mod paged_memory;
mod piece_io;
mod pipeline;
mod pool;
mod pool_file;
mod pool_lock;
mod pool_view;
mod ranges;
mod regions;
mod size;
mod staging_buffer;
mod streaming;
mod streams;
mod window;

pub use allocator::{Allocator, Extent, Extents, footprint};
pub use buffers::{Buffers, Scratch};
pub use copy_batch::DeviceAccess;
pub use copy_job::THREADS_PER_GPU;
pub use cpu_copy::prefetch;
pub use device::{
    Area, DeviceCopy, DeviceMemory, Direction, DmaBuf, Event, Gpu, Ordinal, PageLock, Stream, export_dma_buf,
    gpu_at, gpu_ordinal_at, install_device_memory, notice_devices,
};
pub use gather::{gather, scatter};
pub use headroom::spare_bytes;
pub use layout::Layout;
pub use locate::{Place, PointerCache, is_on_host};
pub use mapping::Mapping;
pub use numa::{INTERLEAVE_BYTES, NumaNode, interleaved_node};
pub use packing_buffer::PackingBuffer;
pub use paged_memory::PagedMemory;
pub use piece_io::{PieceReader, PieceWriter};
pub use pipeline::Pipeline;
pub use pool::{Allocation, Pool, prefault_part_end};
pub use pool_file::{Inherited, PoolIndex, Record, WriteLock};
pub use pool_lock::is_locking_pools;
pub use pool_view::PoolView;
pub use ranges::joined;
pub use regions::{Held, Region, Regions, RemoteAccess};
pub use size::ByteSize;
pub use staging_buffer::StagingBuffer;
pub use streams::{Events, Streams};
pub use window::{Relocation, Window};
