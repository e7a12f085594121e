//! The small values that messages are made of.

use std::cell::RefCell;

thread_local!(static SEEDED: RefCell<Option<fastrand::Rng>> = const { RefCell::new(None) });

/// For simulations: this thread's incarnations and node ids follow from the seed.
pub fn seed_identifiers(seed: u64) {
    SEEDED.set(Some(fastrand::Rng::with_seed(seed)));
}

/// One life of an endpoint. An address is never an identity: a restarted peer has a new incarnation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Incarnation(pub u64);

impl Incarnation {
    pub fn random() -> Self {
        let seeded = SEEDED.with_borrow_mut(|seeded| seeded.as_mut().map(|random| random.u64(..)));
        Self(seeded.unwrap_or_else(|| getrandom::u64().expect("the kernel provides random numbers")))
    }
}

/// One membership of a node. A node that drops its values joins again under a new id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub u64);

impl NodeId {
    pub const NONE: Self = Self(0);

    pub fn random() -> Self {
        Self(Incarnation::random().0)
    }
}

/// Names one value of one key for all time. A later value has a greater version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The incarnation of the master that granted it. These grow from one master to the next.
    pub epoch: u64,
    pub sequence: u64,
}

/// What an endpoint serves. The numbers travel on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[repr(u64)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Engine = 1,
    Node = 2,
    Master = 4,
}

/// The outcome for one key of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok,
    Missing,
    /// A put found a value already there.
    Exists,
    /// Another writer has the key, or the room. Ask again shortly.
    Busy,
    NoSpace,
    /// The claim is no longer valid. Claim again.
    Revoked,
    Leased,
}

/// How a value is kept from eviction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pin {
    #[default]
    None,
    /// Evicted only after every unpinned value, until the pin lapses.
    Soft,
    /// Never evicted.
    Hard,
}

/// What a lookup means for eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    /// Nothing.
    Probe,
    /// The key counts as just used.
    Use,
    /// The key counts as just used, and cannot be evicted until the lease ends.
    Lease,
}

/// Bytes in a process's memory, or in a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub address: u64,
    pub length: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value {
    pub version: Version,
    pub size: u64,
}

/// Some bytes of one of a message's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    /// An index into the message's values.
    pub value: u32,
    pub offset: u64,
    pub length: u64,
}

/// The master's answer for one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub status: Status,
    pub value: Value,
    /// How many of the message's holders are this key's. At least one if the status is `Ok`. With `Exists`
    /// they hold the value that is there.
    pub holders: u16,
}

impl Placement {
    pub fn nowhere(status: Status) -> Self {
        Self { status, value: Value::default(), holders: 0 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeInfo {
    pub id: NodeId,
    /// `host:port`.
    pub address: String,
    /// The node reaches the master over loopback, so others find it on whatever host they find the master.
    pub beside_master: bool,
    /// What its program calls it, if anything. Several nodes may share one.
    pub name: String,
}

/// What a node is told to do with a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    Drop,
    /// From memory to its disk.
    Spill,
    /// The other way.
    Promote,
    /// Begins to load it from the disk, for a read that is about to come.
    Prefetch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

/// A receiver's step in a hand-off from prefill to decode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandoffStep {
    /// The receiver still wants the blocks, which renews the offer.
    Wait,
    /// The receiver has blocks to read into.
    Read,
    /// The receiver has read what it wanted, and asks whether the blocks were held throughout.
    Confirm,
    /// The receiver needs none of the blocks.
    Decline,
    /// The receiver has given up.
    Abandon,
}
