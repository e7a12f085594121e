//! How endpoints describe their RDMA ports and memory to each other.

use std::net::Ipv6Addr;

use flatbuffers::{FlatBufferBuilder, WIPOffset};

use crate::field::Field;
use crate::wire_generated as fb;
use crate::{Error, Incarnation, Range, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

macro_rules! tables {
    ($(
        $(#[$doc:meta])*
        $name:ident($args:ident) { $($(#[$field_doc:meta])* $field:ident: $type:ty),* $(,)? }
    )+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name { $($(#[$field_doc])* pub $field: $type),* }

        impl Field for $name {
            type Stored<'a> = Option<WIPOffset<fb::$name<'a>>>;
            type Read<'a> = Option<fb::$name<'a>>;

            fn store<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Stored<'a> {
                let fields = fb::$args { $($field: self.$field.store(builder)),* };
                Some(fb::$name::create(builder, &fields))
            }

            fn load(read: Self::Read<'_>) -> Result<Self> {
                let read = read.ok_or_else(|| Error::invalid(concat!(stringify!($name), " is missing")))?;
                Ok(Self { $($field: Field::load(read.$field())?),* })
            }
        }

        impl Field for Option<$name> {
            type Stored<'a> = <$name as Field>::Stored<'a>;
            type Read<'a> = <$name as Field>::Read<'a>;

            fn store<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Stored<'a> {
                self.as_ref()?.store(builder)
            }

            fn load(read: Self::Read<'_>) -> Result<Self> {
                read.map(|read| $name::load(Some(read))).transpose()
            }
        }
    )+};
}

tables! {
    /// One address of one active port.
    RailEnd(RailEndArgs) {
        /// The port's place among its endpoint's, for the whole life of that.
        port: u8,
        name: String,
        kind: GidKind,
        gid: Ipv6Addr,
        gid_index: u8,
        /// How many leading bits of the GID name its subnet.
        prefix_bits: u8,
        lid: u16,
        /// In bytes.
        mtu: u16,
        /// How many READs it handles at once.
        reads: u8,
        megabits: u32,
        /// The user has pinned another GID.
        ruled_out: bool,
    }

    /// One end's queue pair.
    QueueEnd(QueueEndArgs) {
        number: u32,
        first_packet: u32,
        /// A page that holds nothing, for proofs and heartbeats.
        scratch: u64,
        scratch_key: u32,
        /// Of this end's keys.
        generation: u64,
    }

    /// Memory that a peer's device may reach.
    Window(WindowArgs) {
        address: u64,
        length: u64,
        writable: bool,
        /// Zero for host memory. Each GPU has a number of its own.
        gpu: u8,
        /// For each port.
        keys: Vec<u32>,
        /// How far it is from each port.
        distances: Vec<u8>,
    }

    /// A caller's buffers, open to the peer for one request.
    Offer(OfferArgs) {
        from: Incarnation,
        /// The only rails that may be used. Closing them takes the offer back.
        rails: Vec<u32>,
        windows: Vec<Window>,
        /// End to end, they match the request's parts.
        ranges: Vec<Range>,
    }
}
