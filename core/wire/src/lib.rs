//! What kvferry's processes say to each other.
//!
//! A connection carries frames. A frame is a 16-byte prefix, a FlatBuffers header and a payload. The
//! header holds one [`Message`] with the descriptors of a whole batch. The payload never passes through
//! this crate: it goes straight between the socket and the caller's memory.
//!
//! [`encode`] makes everything up to the payload and [`FrameDecoder`] reads it back. Neither owns a
//! socket. A decoded message has been verified, is within the [`limits`] and is consistent in itself, so
//! its lists can be indexed without further checks.

mod body;
mod check;
mod descriptor;
mod error;
mod field;
mod frame;
mod keys;
pub mod limits;
mod message;
mod tables;
mod types;
mod version_map;
#[allow(unsafe_code, warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod wire_generated;

pub use body::{Body, Reply};
pub use check::{check_replicas, check_value_size, total_length};
pub use descriptor::{Descriptor, Lane, Order, Pages, check_lanes};
pub use error::{Error, ErrorKind, Result};
pub use frame::{Frame, FrameDecoder, FrameError, encode, encode_spliced};
pub use keys::{DEFAULT_TENANT, Keys, printable_key, split_tenant, tenant_of, tenant_prefix};
pub use message::*;
pub use tables::*;
pub use types::*;
pub use version_map::VersionMap;

/// The protocol versions that this build speaks.
pub const VERSIONS: std::ops::RangeInclusive<u16> = 2..=2;
/// Where a master listens unless told otherwise.
pub const MASTER_PORT: u16 = 50051;
