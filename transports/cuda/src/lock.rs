//! Page-locked host memory, which a GPU copies without the CPU's help.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::sync::Arc;

use kvferry_memory::Mapping;
use kvferry_shard::Process;
use kvferry_wire::Result;

use crate::api::host_pointer;
use crate::context::Context;

const FOR_ALL_CONTEXTS: c_uint = 1;

pub(crate) struct Locked {
    context: &'static Context,
    mapping: Arc<Mapping>,
    process: Process,
}

impl Locked {
    pub(crate) fn new(context: &'static Context, mapping: &Arc<Mapping>) -> Result<Self> {
        let (start, bytes) = (host_pointer(mapping.address()), mapping.length() as usize);
        context.within(|| {
            // SAFETY: the result keeps the mapping until it has been unregistered.
            let status = unsafe { (context.api.register_host)(start, bytes, FOR_ALL_CONTEXTS) };
            context.check(status, "page-lock host memory for")
        })?;
        Ok(Self { context, mapping: mapping.clone(), process: Process::current() })
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: `new` registered it.
            let unregister =
                || unsafe { (self.context.api.unregister_host)(host_pointer(self.mapping.address())) };
            // It fails only when the context is lost, and the lock with it.
            let _ = self.context.within(|| Ok(unregister()));
        }
    }
}
