//! What a pool file's index says of a value beside its place: its version, its writer's options and its key.

use std::sync::Arc;

use kvferry_memory::{PoolIndex, Record};
use kvferry_wire::{Pin, Version, limits};

use crate::table::{Object, PutOptions};

pub(crate) fn record(index: &Arc<PoolIndex>, version: Version, object: &Object) -> Option<Record> {
    let (epoch, sequence) = (version.epoch.to_le_bytes(), version.sequence.to_le_bytes());
    let options = [object.options.pin as u8, object.options.replicas];
    index.add(&[&epoch, &sequence, &options, &object.key], &object.memory)
}

/// Returns the version, the options and the key.
pub(crate) fn parse(label: &[u8]) -> Option<(Version, PutOptions, &[u8])> {
    let (epoch, rest) = label.split_first_chunk()?;
    let (sequence, rest) = rest.split_first_chunk()?;
    let (&[pin, replicas], key) = rest.split_first_chunk()?;
    let pin = *[Pin::None, Pin::Soft, Pin::Hard].get(usize::from(pin))?;
    let version = Version { epoch: u64::from_le_bytes(*epoch), sequence: u64::from_le_bytes(*sequence) };
    (key.len() as u64 <= limits::QUALIFIED_KEY_BYTES).then_some((version, PutOptions { pin, replicas }, key))
}
