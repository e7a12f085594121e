//! How each type of a message's field is stored in a FlatBuffer.

use std::net::Ipv6Addr;

use flatbuffers::{FlatBufferBuilder, ForwardsUOffset, Vector, WIPOffset};

use crate::wire_generated as fb;
use crate::*;

pub(crate) trait Field: Sized {
    /// What the generated builder takes.
    type Stored<'a>;
    /// What the generated reader gives.
    type Read<'a>;

    fn store<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Stored<'a>;
    fn load(read: Self::Read<'_>) -> Result<Self>;
}

/// A type of fixed size with a twin in the generated code.
pub(crate) trait Fixed: Copy {
    type Twin;

    fn to_twin(self) -> Self::Twin;
    fn from_twin(twin: Self::Twin) -> Result<Self>;
}

macro_rules! fixed {
    ($ours:ty => $twin:ty, |$value:ident| $to:expr, |$read:ident| $from:expr) => {
        impl Fixed for $ours {
            type Twin = $twin;

            fn to_twin(self) -> $twin {
                let $value = self;
                $to
            }

            fn from_twin($read: $twin) -> Result<Self> {
                Ok($from)
            }
        }
    };
    ($($primitive:ty),+) => { $(fixed!($primitive => $primitive, |value| value, |read| read);)+ };
}

macro_rules! enumeration {
    ($name:ident { $($variant:ident),+ }) => {
        fixed!($name => fb::$name,
            |value| match value { $($name::$variant => fb::$name::$variant),+ },
            |read| match read {
                $(fb::$name::$variant => $name::$variant,)+
                other => return Err(Error::invalid(format!("unknown {} {}", stringify!($name), other.0))),
            });
    };
}

fixed!(bool, u8, u16, u32, u64);
fixed!(Incarnation => u64, |value| value.0, |read| Incarnation(read));
fixed!(NodeId => u64, |value| value.0, |read| NodeId(read));
fixed!(ErrorKind => u16, |value| value as u16, |read| ErrorKind::from_code(read));
fixed!(Option<Role> => u64, |value| value.map_or(0, |role| role as u64), |read| Role::from_repr(read));
enumeration!(Status { Ok, Missing, Exists, Busy, NoSpace, Revoked, Leased });
enumeration!(Pin { None, Soft, Hard });
enumeration!(Intent { Probe, Use, Lease });
enumeration!(Move { Drop, Spill, Promote, Prefetch });
enumeration!(Order { ByBlock, ByLane });
enumeration!(HandoffStep { Wait, Read, Confirm, Decline, Abandon });
enumeration!(GidKind { InfiniBand, RoceV1, RoceV2 });
fixed!(Version => fb::Version,
    |version| fb::Version::new(version.epoch, version.sequence),
    |read| Version { epoch: read.epoch(), sequence: read.sequence() });
fixed!(Value => fb::Value,
    |value| fb::Value::new(&value.version.to_twin(), value.size),
    |read| Value { version: Version::from_twin(*read.version())?, size: read.size() });
fixed!(Range => fb::Range,
    |range| fb::Range::new(range.address, range.length),
    |read| Range { address: read.address(), length: read.length() });
fixed!(Lane => fb::Lane,
    |lane| fb::Lane::new(lane.base, lane.stride, lane.size),
    |read| Lane { base: read.base(), stride: read.stride(), size: read.size() });
fixed!(Part => fb::Part,
    |part| fb::Part::new(part.offset, part.length, part.value),
    |read| Part { value: read.value(), offset: read.offset(), length: read.length() });
fixed!(Placement => fb::Placement,
|place| fb::Placement::new(&place.value.to_twin(), place.holders, place.status.to_twin()),
|read| Placement {
    status: Status::from_twin(read.status())?,
    value: Value::from_twin(*read.value())?,
    holders: read.holders(),
});

impl<T: Fixed> Field for T {
    type Stored<'a> = T::Twin;
    type Read<'a> = T::Twin;

    fn store<'a>(&self, _: &mut FlatBufferBuilder<'a>) -> Self::Stored<'a> {
        self.to_twin()
    }

    fn load(read: Self::Read<'_>) -> Result<Self> {
        Self::from_twin(read)
    }
}

macro_rules! inline_lists {
    ($($ours:ty),+) => {$(
        impl Field for Vec<$ours> {
            type Stored<'a> = Option<WIPOffset<Vector<'a, <$ours as Fixed>::Twin>>>;
            type Read<'a> = Option<Vector<'a, <$ours as Fixed>::Twin>>;

            fn store<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Stored<'a> {
                Some(builder.create_vector_from_iter(self.iter().map(|value| value.to_twin())))
            }

            fn load(read: Self::Read<'_>) -> Result<Self> {
                let read = read.unwrap_or_default();
                let mut values = Vec::with_capacity(read.len());
                for element in read {
                    values.push(<$ours>::from_twin(element.to_owned())?);
                }
                Ok(values)
            }
        }
    )+};
}

inline_lists!(u8, u16, u32, u64, NodeId, Status, Pin, Move, Version, Value, Range, Lane, Part, Placement);

impl Field for String {
    type Stored<'a> = Option<WIPOffset<&'a str>>;
    type Read<'a> = Option<&'a str>;

    fn store<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Stored<'a> {
        Some(builder.create_string(self))
    }

    fn load(read: Self::Read<'_>) -> Result<Self> {
        Ok(read.unwrap_or_default().to_owned())
    }
}

impl Field for Ipv6Addr {
    type Stored<'a> = <Vec<u8> as Field>::Stored<'a>;
    type Read<'a> = <Vec<u8> as Field>::Read<'a>;

    fn store<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Stored<'a> {
        Some(builder.create_vector(&self.octets()))
    }

    fn load(read: Self::Read<'_>) -> Result<Self> {
        let octets = <[u8; 16]>::try_from(read.unwrap_or_default().bytes());
        octets.map(Self::from).map_err(|_| Error::invalid("a GID does not have 16 bytes"))
    }
}

impl Field for Keys {
    type Stored<'a> = Option<WIPOffset<fb::Keys<'a>>>;
    type Read<'a> = Option<fb::Keys<'a>>;

    fn store<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Stored<'a> {
        let (bytes, ends) = self.as_parts();
        let (bytes, ends) = (Some(builder.create_vector(bytes)), Some(builder.create_vector(ends)));
        Some(fb::Keys::create(builder, &fb::KeysArgs { bytes, ends }))
    }

    fn load(read: Self::Read<'_>) -> Result<Self> {
        let Some(keys) = read else { return Ok(Self::default()) };
        Self::from_parts(keys.bytes().unwrap_or_default().bytes(), Field::load(keys.ends())?)
    }
}

impl Field for NodeInfo {
    type Stored<'a> = Option<WIPOffset<fb::NodeInfo<'a>>>;
    type Read<'a> = Option<fb::NodeInfo<'a>>;

    fn store<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Stored<'a> {
        let (address, name) = (self.address.store(builder), self.name.store(builder));
        let fields = fb::NodeInfoArgs { id: self.id.0, address, beside_master: self.beside_master, name };
        Some(fb::NodeInfo::create(builder, &fields))
    }

    fn load(read: Self::Read<'_>) -> Result<Self> {
        let node = read.ok_or_else(|| Error::invalid("the node is not described"))?;
        let (address, name) = (String::load(node.address())?, String::load(node.name())?);
        limits::within(address.len() as u64, limits::ADDRESS_BYTES, "bytes in an address")?;
        limits::within(name.len() as u64, limits::NAME_BYTES, "bytes in a node's name")?;
        Ok(Self { id: NodeId(node.id()), address, beside_master: node.beside_master(), name })
    }
}

/// A list of fields that the buffer refers to by offset.
macro_rules! indirect_list {
    ($ours:ty => $twin:ty) => {
        impl Field for Vec<$ours> {
            type Stored<'a> = Option<WIPOffset<Vector<'a, ForwardsUOffset<$twin>>>>;
            type Read<'a> = Option<Vector<'a, ForwardsUOffset<$twin>>>;

            fn store<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Stored<'a> {
                let offsets: Vec<_> = self.iter().filter_map(|element| element.store(builder)).collect();
                Some(builder.create_vector(&offsets))
            }

            fn load(read: Self::Read<'_>) -> Result<Self> {
                read.unwrap_or_default().iter().map(|element| Field::load(Some(element))).collect()
            }
        }
    };
}

indirect_list!(String => &'a str);
indirect_list!(NodeInfo => fb::NodeInfo<'a>);
indirect_list!(RailEnd => fb::RailEnd<'a>);
indirect_list!(RemoteMr => fb::RemoteMr<'a>);
indirect_list!(HandoffEvent => fb::HandoffEvent<'a>);
indirect_list!(Outcome => fb::Outcome<'a>);

/// Tables that are parts of messages.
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

pub(crate) use tables;
