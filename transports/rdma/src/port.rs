//! One port of a device, which may be reset and opened again.

use std::sync::Arc;

use kvferry_memory::{ByteSize, Mapping, RemoteAccess};
use kvferry_wire::Range;
use parking_lot::RwLock;

use crate::nic::{Keys, Nic, Registering};
use crate::registration::lock_limit;
use crate::topology::Place;
use crate::{Settings, port_config};

pub(crate) struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) place: Place,
    /// `None` if neither the settings nor the host give one.
    pub(crate) traffic_class: Option<u8>,
    context: RwLock<Arc<Context>>,
}

/// A port's device, from its opening until its reset.
pub(crate) struct Context {
    pub(crate) nic: Arc<dyn Nic>,
    pub(crate) scratch_keys: Keys,
    /// How often the device has been opened before.
    pub(crate) epoch: u32,
}

impl Context {
    /// Checks that the port can register memory and make a queue pair. The error says what it cannot do.
    pub(crate) fn open(
        nic: Arc<dyn Nic>,
        number: u8,
        partition: u16,
        scratch: &Mapping,
    ) -> Result<Self, String> {
        let range = Range { address: scratch.address(), length: scratch.length() };
        let (name, size) = (nic.name(), ByteSize(range.length));
        let scratch_keys = nic
            .register(&Registering { range, access: RemoteAccess::ReadWrite, writable: true, dma_buf: None })
            .map_err(|cause| format!("{name} cannot register {size}: {cause}; {}", lock_limit()))?;
        let queue = nic.clone().channel().and_then(|channel| channel.queue(number, partition, 0));
        let place = if partition == 0 { String::new() } else { format!(" with MC_PKEY_INDEX={partition}") };
        queue
            .map_err(|cause| format!("{name} cannot make a reliable connected queue pair{place}: {cause}"))?;
        Ok(Self { nic, scratch_keys, epoch: 0 })
    }
}

impl Port {
    pub(crate) fn new(context: Context, number: u8, settings: &Settings) -> Self {
        let (device, mut place) = (context.nic.name().to_owned(), Place::of_device(context.nic.location()));
        place.numa = settings.topology.as_ref().and_then(|given| given.numa_node(&device)).or(place.numa);
        let traffic_class =
            settings.traffic_class.or_else(|| port_config::traffic_class(settings.sysfs(), &device, number));
        Self { device, number, place, traffic_class, context: RwLock::new(Arc::new(context)) }
    }

    pub(crate) fn name(&self) -> String {
        let Self { device, number, .. } = self;
        if *number == 1 { device.clone() } else { format!("{device}:{number}") }
    }

    pub(crate) fn context(&self) -> Arc<Context> {
        self.context.read().clone()
    }

    pub(crate) fn replace_context(&self, context: Context) {
        let mut current = self.context.write();
        *current = Arc::new(Context { epoch: current.epoch + 1, ..context });
    }
}
