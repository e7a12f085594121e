//! Where an address is.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};

use kvferry_memory::{Area, Ordinal};
use kvferry_wire::limits::MIB;

use crate::api::{Api, Status};
use crate::context::Context;

const MEMORY_TYPE: c_int = 2;
const DEVICE_ORDINAL: c_int = 9;
const RANGE_START: c_int = 11;
const RANGE_SIZE: c_int = 12;

const ON_HOST: c_uint = 1;
const ON_DEVICE: c_uint = 2;

/// The driver reserves address space in aligned blocks of at least this size, so a block with ordinary
/// memory in it has no device memory. Were that ever untrue, the kernel would refuse the address.
const BLOCK_BYTES: u64 = 2 * MIB;

#[derive(Default)]
struct Attributes {
    memory_type: c_uint,
    ordinal: c_int,
    start: u64,
    size: usize,
}

pub(crate) fn area_at(api: &'static Api, address: u64) -> Area {
    let is_whole = |found: &Attributes| found.memory_type != ON_DEVICE || found.size > 0;
    let found = ask(api, address, 4)
        .filter(is_whole)
        .or_else(|| ask_in_its_context(api, address))
        .unwrap_or_default();
    let bytes = found.start..found.start.saturating_add(found.size as u64);
    match bytes.contains(&address).then_some(found.memory_type) {
        Some(ON_DEVICE) => Area { bytes, gpu: Some(Ordinal(found.ordinal as u32)) },
        Some(ON_HOST) => Area { bytes, gpu: None },
        _ => {
            let block = address - address % BLOCK_BYTES;
            Area { bytes: block..block.saturating_add(BLOCK_BYTES), gpu: None }
        }
    }
}

/// The manual does not promise an allocation's range to a thread that has no context, and a shard has none.
fn ask_in_its_context(api: &'static Api, address: u64) -> Option<Attributes> {
    let found = ask(api, address, 2).filter(|found| found.memory_type == ON_DEVICE)?;
    Context::of(api, Ordinal(found.ordinal as u32)).ok()?.within(|| Ok(ask(api, address, 4))).ok()?
}

/// For the first `count` of the attributes.
fn ask(api: &Api, address: u64, count: c_uint) -> Option<Attributes> {
    let (mut found, mut wanted) =
        (Attributes::default(), [MEMORY_TYPE, DEVICE_ORDINAL, RANGE_START, RANGE_SIZE]);
    let mut answers = [
        (&raw mut found.memory_type).cast(),
        (&raw mut found.ordinal).cast(),
        (&raw mut found.start).cast(),
        (&raw mut found.size).cast(),
    ];
    // SAFETY: each answer has the type of its attribute, and there are four.
    let status = unsafe {
        (api.get_pointer_attributes)(count.min(4), wanted.as_mut_ptr(), answers.as_mut_ptr(), address)
    };
    (status == Status::SUCCESS).then_some(found)
}
