//! The limits on what a caller or a peer may ask for. `docs/limits.md` lists them for users.

use crate::{Error, Result};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// vLLM's keys have about 150 bytes.
pub const KEY_BYTES: u64 = 4 * KIB;
/// Its length is one byte of every key on the wire.
pub const TENANT_BYTES: u64 = 255;
/// Tenants with a quota. With the longest names, their record still fits into one answer of etcd's.
pub const QUOTAS: u64 = 1024;
/// A key with its tenant in front.
pub const QUALIFIED_KEY_BYTES: u64 = 1 + TENANT_BYTES + KEY_BYTES;
/// A million tokens in 16-token blocks are 65,536 keys.
pub const BATCH_KEYS: u64 = 1 << 18;
/// All keys of a batch together, each with its tenant.
pub const BATCH_KEY_BYTES: u64 = 64 * MIB;
/// The pieces that one message moves. A call with more is cut into rounds.
pub const BATCH_PIECES: u64 = 1 << 20;
/// The pieces of a call's flat list. A million tokens in blocks of 16, in 80 layers of two lanes, are 10 million.
pub const CALL_PIECES: u64 = 1 << 24;
/// The blocks of a paged descriptor.
pub const BATCH_BLOCKS: u64 = 1 << 20;
/// The lanes of a paged cache. A large model has 160.
pub const LANES: u64 = 1 << 16;
/// SGLang sends 1 GiB in a call. This is also the largest payload of a frame.
pub const BATCH_BYTES: u64 = 1024 * GIB;
/// LMCache's chunks have 32 MiB.
pub const VALUE_BYTES: u64 = 64 * GIB;
/// A commit names the replicas that were written in a 16-bit mask.
pub const REPLICAS: u64 = 16;
/// Nodes that a put may prefer.
pub const PREFERRED_NODES: u64 = 64;
/// A regular expression that selects keys.
pub const PATTERN_BYTES: u64 = 4 * KIB;
/// A notification's name and text together.
pub const NOTE_BYTES: u64 = MIB;
/// Notifications that an engine keeps for a program that is slow to take them.
pub const WAITING_NOTES: u64 = 1 << 16;
/// Those notifications together.
pub const WAITING_NOTE_BYTES: u64 = 64 * MIB;
/// The hand-offs that a sender has open, and also the endings that it remembers.
pub const HANDOFFS: u64 = 1 << 16;
/// The decode workers that take one prefill worker's hand-off.
pub const HANDOFF_READERS: u64 = 1024;
/// Expulsions that masters and nodes remember for each other.
pub const EXPULSIONS: u64 = 1024;
/// RDMA ports that one endpoint uses.
pub const RDMA_PORTS: u64 = 32;
/// Rails between two endpoints.
pub const RDMA_RAILS: u64 = 256;
/// GIDs of one port that are tried.
pub const PORT_GIDS: u64 = 16;
/// Peers that one probe tries side by side.
pub const PROBED_PEERS: u64 = 64;
/// Probes that one process runs side by side.
pub const PROBES_AT_ONCE: u64 = 4;
/// A trial's duration, and its idle timeout.
pub const TRIAL_MS: u64 = 60_000;
/// A 400 Gb/s rail moves this in about one round trip of its request.
pub const SAMPLE_BYTES: u64 = 4 * MIB;
/// Samples that are on one rail at once, which keeps it busy during those round trips.
pub const SAMPLE_LANES: u64 = 4;
/// A DNS name and a port.
pub const ADDRESS_BYTES: u64 = 264;
/// What a program calls its node, or its model.
pub const NAME_BYTES: u64 = KIB;
/// The largest batch takes 64 MiB for its keys and 31 MiB for its descriptors.
pub const HEADER_BYTES: u64 = 128 * MIB;
/// What a peer may send before it has said hello.
pub const HELLO_BYTES: u64 = 4 * KIB;
/// The large headers that are arriving at one process, together.
pub const ARRIVING_HEADER_BYTES: u64 = 4 * HEADER_BYTES;

/// Refuses an amount above its limit. `what` names it, such as "pieces in a batch".
#[inline]
pub fn within(amount: u64, limit: u64, what: &str) -> Result<()> {
    if amount > limit { Err(past_limit(amount, limit, what)) } else { Ok(()) }
}

#[cold]
fn past_limit(amount: u64, limit: u64, what: &str) -> Error {
    Error::invalid(format!("{amount} {what}, but the limit is {limit}"))
}

/// The end of a range, unless it wraps around.
#[inline]
pub fn end_of(start: u64, length: u64) -> Result<u64> {
    start.checked_add(length).ok_or_else(|| {
        Error::invalid(format!("{length} bytes at {start:#x} wrap around the end of the address space"))
    })
}

/// Refuses a reply that does not answer each key that was asked about.
pub fn check_answers(asked: usize, answered: usize) -> Result<()> {
    if asked != answered {
        return Err(Error::protocol(format!("a peer gave {answered} answers for {asked} keys")));
    }
    Ok(())
}

/// Refuses two lists that should match one for one and do not.
#[inline]
pub fn same_length(first: (&str, usize), second: (&str, usize)) -> Result<()> {
    if first.1 == second.1 { Ok(()) } else { Err(unequal(first, second)) }
}

#[cold]
fn unequal((first, first_count): (&str, usize), (second, second_count): (&str, usize)) -> Error {
    Error::invalid(format!(
        "{first_count} {first} but {second_count} {second}: the lists must be equally long"
    ))
}
