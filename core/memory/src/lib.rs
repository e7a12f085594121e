//! The three kinds of memory that kvferry moves bytes in and out of.
//!
//! - [`Buffers`] are a caller's, lent for one call.
//! - [`Regions`] are a program's, registered so that peers can address them.
//! - A [`Pool`] is a node's own, cut into values by an [`Allocator`].
//!
//! Each hands out pieces that borrow from a guard, so memory cannot be released or reused while a
//! transfer still has a piece of it.

mod allocator;
mod buffers;
mod headroom;
mod mapping;
mod pool;
mod regions;
mod size;

pub use allocator::{Allocator, Extent, Extents, footprint};
pub use buffers::Buffers;
pub use mapping::Mapping;
pub use pool::{Allocation, Pool};
pub use regions::{Held, Region, Regions, RemoteAccess};
pub use size::ByteSize;
