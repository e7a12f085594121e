//! Where an address is. Asking needs no context.

use std::ffi::{c_int, c_uint};

use kvferry_memory::{Area, Ordinal};
use kvferry_wire::limits::MIB;

use crate::api::{Api, Status};

const MEMORY_TYPE: c_int = 2;
const DEVICE_ORDINAL: c_int = 9;
const RANGE_START: c_int = 11;
const RANGE_SIZE: c_int = 12;

const ON_HOST: c_uint = 1;
const ON_DEVICE: c_uint = 2;

/// The driver reserves address space in aligned blocks of at least this size, so a block with ordinary
/// memory in it has no device memory. Were that ever untrue, the kernel would refuse the address.
const BLOCK_BYTES: u64 = 2 * MIB;

pub(crate) fn area_at(api: &Api, address: u64) -> Area {
    let (mut memory_type, mut ordinal, mut start, mut size): (c_uint, c_int, u64, usize) = (0, 0, 0, 0);
    let mut wanted = [MEMORY_TYPE, DEVICE_ORDINAL, RANGE_START, RANGE_SIZE];
    let mut answers = [
        (&raw mut memory_type).cast(),
        (&raw mut ordinal).cast(),
        (&raw mut start).cast(),
        (&raw mut size).cast(),
    ];
    // SAFETY: each answer has the type of its attribute.
    let status =
        unsafe { (api.get_pointer_attributes)(4, wanted.as_mut_ptr(), answers.as_mut_ptr(), address) };
    let bytes = start..start.saturating_add(size as u64);
    match (status == Status::SUCCESS && bytes.contains(&address)).then_some(memory_type) {
        Some(ON_DEVICE) => Area { bytes, gpu: Some(Ordinal(ordinal as u32)) },
        Some(ON_HOST) => Area { bytes, gpu: None },
        _ => {
            let block = address - address % BLOCK_BYTES;
            Area { bytes: block..block.saturating_add(BLOCK_BYTES), gpu: None }
        }
    }
}
