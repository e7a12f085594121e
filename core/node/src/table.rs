//! What a node holds. It owns no socket and reads no clock.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use kvferry_memory::{Allocation, Inherited, Pool, PoolIndex, Record};
use kvferry_wire::{Inventory, NodeId, Part, Pin, Status, Value, Version, VersionMap};
use smallvec::SmallVec;

use crate::label;

/// How many values are handled under one hold of the table's lock, and sent to the master in one message.
pub(crate) const SLICE: usize = 2048;

/// What a value's writer asked for. The node only passes it on to the next master.
#[derive(Clone, Copy, Default)]
pub(crate) struct PutOptions {
    pub(crate) pin: Pin,
    pub(crate) replicas: u8,
}

impl PutOptions {
    pub(crate) fn list(self, inventory: &mut Inventory, key: &[u8], value: Value) {
        inventory.keys.push(&[], key);
        inventory.values.push(value);
        inventory.pins.push(self.pin);
        inventory.replicas.push(self.replicas);
    }
}

/// A value in memory. Transfers share it with the table, so it is reused only when the last has stopped.
pub(crate) struct Object {
    pub(crate) key: Box<[u8]>,
    pub(crate) options: PutOptions,
    pub(crate) memory: Allocation,
}

impl Object {
    fn is(&self, key: &[u8], value: Value) -> bool {
        *self.key == *key && self.memory.size() == value.size
    }
}

/// The table's share of an object, and its record if it is sealed in a pool file.
struct Listed(Arc<Object>, Option<Record>);

impl Drop for Listed {
    fn drop(&mut self) {
        // The record goes first, since the memory may be reused at once.
        self.1 = None;
        self.0.memory.linger();
    }
}

/// A value whose parts are arriving, perhaps on several connections.
struct Arriving {
    object: Listed,
    /// The start and end of each part that has arrived, in order.
    received: SmallVec<[(u64, u64); 2]>,
}

impl Arriving {
    fn completes_with(&mut self, Range { start, end }: Range<u64>) -> bool {
        let (parts, whole) = (&mut self.received, (0, self.object.0.memory.size()));
        if (start, end) == whole {
            return true;
        }
        parts.insert(parts.partition_point(|other| other.0 < start), (start, end));
        parts.dedup_by(|next, last| {
            let touches = next.0 <= last.1;
            last.1 = if touches { last.1.max(next.1) } else { last.1 };
            touches
        });
        parts[..] == [whole]
    }
}

/// A request's share of a value whose bytes it is to move, or else the status that says why it moves none.
pub(crate) type Held = Result<Arc<Object>, Status>;

pub(crate) struct Table {
    id: NodeId,
    pub(crate) pool: Arc<Pool>,
    pub(crate) index: Option<Arc<PoolIndex>>,
    sealed: VersionMap<Listed>,
    arriving: VersionMap<Arriving>,
    /// The least version that may be written. Versions of other epochs may not be written at all.
    floor: Version,
    /// Versions from the floor up that were dropped, perhaps before their first byte came.
    revoked: BTreeSet<Version>,
    /// What the node is to fetch from others. Such a version has no claim, so the floor says nothing about it.
    expected: BTreeSet<Version>,
    /// The versions that the node is to load from its disk and keep in memory.
    promoting: BTreeSet<Version>,
}

impl Table {
    pub(crate) fn new(id: NodeId, pool: Arc<Pool>) -> Self {
        let (sealed, arriving, floor, revoked, expected, promoting) = Default::default();
        Self { id, pool, index: None, sealed, arriving, floor, revoked, expected, promoting }
    }

    /// A table on a pool file, with the values that the last process left there.
    pub(crate) fn inherit(
        id: NodeId,
        pool: Arc<Pool>,
        index: Arc<PoolIndex>,
        values: Vec<Inherited>,
    ) -> Self {
        let parse = |Inherited { record, label, memory }| {
            let Some((version, options, key)) = label::parse(&label) else {
                drop(record);
                return None;
            };
            Some((version, Listed(Arc::new(Object { key: key.into(), options, memory }), Some(record))))
        };
        let mut values: Vec<_> = values.into_iter().filter_map(parse).collect();
        values.sort_unstable_by_key(|(version, _)| *version);
        let mut table = Self { index: Some(index), ..Self::new(id, pool) };
        values.into_iter().for_each(|(version, listed)| table.sealed.insert(version, listed));
        table
    }

    /// Ends the membership. It keeps only the sealed values, and admits none until its floor is raised.
    pub(crate) fn rename(&mut self, id: NodeId) {
        self.id = id;
        (self.arriving, self.floor, self.revoked, self.expected, self.promoting) = Default::default();
    }

    fn seal(&mut self, version: Version, mut listed: Listed) {
        listed.1 = self.index.as_ref().and_then(|index| label::record(index, version, &listed.0));
        self.sealed.insert(version, listed);
    }

    pub(crate) fn id(&self) -> NodeId {
        self.id
    }

    pub(crate) fn read(&self, key: &[u8], value: Value) -> Option<Arc<Object>> {
        self.sealed.get(value.version).map(|listed| &listed.0).filter(|object| object.is(key, value)).cloned()
    }

    /// Returns the memory to write the value to. The status is `Exists` if the value is whole already.
    pub(crate) fn admit(&mut self, key: &[u8], value: Value, options: PutOptions) -> Held {
        let version = value.version;
        if let Some(Listed(object, _)) = self.sealed.get(version) {
            return Err(if object.is(key, value) { Status::Exists } else { Status::Revoked });
        }
        if let Some(Arriving { object: Listed(object, _), .. }) = self.arriving.get(version) {
            return if object.is(key, value) { Ok(object.clone()) } else { Err(Status::Revoked) };
        }
        if version.epoch != self.floor.epoch || version < self.floor || self.revoked.contains(&version) {
            return Err(Status::Revoked);
        }
        let memory = self.pool.allocate(value.size).ok_or(Status::NoSpace)?;
        let object = Arc::new(Object { key: key.into(), options, memory });
        self.arriving
            .insert(version, Arriving { object: Listed(object.clone(), None), received: SmallVec::new() });
        Ok(object)
    }

    /// Whether the value is still arriving into `object`, and this part of it is not there yet.
    pub(crate) fn awaits(&self, version: Version, object: &Arc<Object>, part: &Part) -> bool {
        let covers = |&(start, end): &(u64, u64)| start <= part.offset && part.offset + part.length <= end;
        self.arriving.get(version).is_some_and(|arriving| {
            Arc::ptr_eq(&arriving.object.0, object) && !arriving.received.iter().any(covers)
        })
    }

    /// Notes that a part is in `object`, and seals the value if that was the last.
    pub(crate) fn received(&mut self, version: Version, object: &Arc<Object>, part: &Part) -> Status {
        let is_same = |other: &Listed| Arc::ptr_eq(&other.0, object);
        let Some(arriving) = self.arriving.get_mut(version).filter(|arriving| is_same(&arriving.object))
        else {
            return if self.sealed.get(version).is_some_and(is_same) { Status::Ok } else { Status::Revoked };
        };
        if arriving.completes_with(part.offset..part.offset + part.length)
            && let Some(whole) = self.arriving.remove(version)
        {
            self.seal(version, whole.object);
        }
        Status::Ok
    }

    /// Begins a replication task. The one before it is over.
    pub(crate) fn expect(&mut self, values: &[Value]) {
        self.expected = values.iter().map(|value| value.version).collect();
    }

    /// Seals a value that was fetched, unless it has been dropped since it was expected.
    pub(crate) fn adopt(&mut self, version: Version, object: Object) -> bool {
        let is_expected = self.expected.remove(&version);
        if is_expected {
            self.seal(version, Listed(Arc::new(object), None));
        }
        is_expected
    }

    pub(crate) fn has(&self, version: Version) -> bool {
        self.sealed.get(version).is_some()
    }

    /// Takes a value out, for the disk.
    pub(crate) fn spill(&mut self, version: Version) -> Option<Arc<Object>> {
        self.promoting.remove(&version);
        self.sealed.remove(version).map(|listed| listed.0.clone())
    }

    /// The sealed values whose versions come after `after`, in order.
    pub(crate) fn sealed_after(
        &self,
        after: Option<Version>,
    ) -> impl Iterator<Item = (Version, &Arc<Object>)> {
        self.sealed.after(after).map(|(version, listed)| (version, &listed.0))
    }

    pub(crate) fn begin_promotion(&mut self, version: Version) {
        self.promoting.insert(version);
    }

    pub(crate) fn is_promoting(&self, version: Version) -> bool {
        self.promoting.contains(&version)
    }

    /// Seals a value from the disk, unless it has been dropped or spilled again meanwhile.
    pub(crate) fn promote(&mut self, version: Version, object: Arc<Object>) {
        if self.promoting.remove(&version) && !self.has(version) {
            object.memory.stay();
            self.seal(version, Listed(object, None));
        }
    }

    pub(crate) fn drop_version(&mut self, version: Version) {
        self.promoting.remove(&version);
        self.expected.remove(&version);
        self.sealed.remove(version);
        self.arriving.remove(version);
        if version.epoch == self.floor.epoch && version >= self.floor {
            self.revoked.insert(version);
        }
    }

    /// Every claim below `floor` has ended. With a new epoch, so has every claim of the old master.
    pub(crate) fn raise_floor(&mut self, floor: Version) {
        if floor.epoch != self.floor.epoch {
            (self.arriving, self.revoked, self.expected, self.promoting) = Default::default();
        } else if floor > self.floor {
            while self.arriving.remove_first_if(|version| *version < floor) {}
            self.revoked = self.revoked.split_off(&floor);
        } else {
            return;
        }
        self.floor = floor;
    }

    /// Lists at most `most` sealed values whose versions come after `after`.
    pub(crate) fn inventory(&self, after: Option<Version>, most: usize) -> Inventory {
        let (keys, values, pins, replicas) = Default::default();
        let mut inventory = Inventory { node: self.id, keys, values, pins, replicas, on_disk: false };
        for (version, object) in self.sealed_after(after).take(most) {
            object.options.list(&mut inventory, &object.key, Value { version, size: object.memory.size() });
        }
        inventory
    }

    /// Drops up to `most` values. Returns false once none is left.
    pub(crate) fn drop_some(&mut self, most: usize) -> bool {
        (0..most).all(|_| self.sealed.remove_first_if(|_| true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLOOR: Version = Version { epoch: 7, sequence: 10 };

    fn table() -> Table {
        let mut table = Table::new(NodeId(1), Pool::new(1024, false, drop).unwrap());
        table.raise_floor(FLOOR);
        table
    }

    fn value(sequence: u64, size: u64) -> Value {
        Value { version: Version { sequence, ..FLOOR }, size }
    }

    fn write(table: &mut Table, value: Value, offset: u64, length: u64) -> Status {
        match table.admit(b"key", value, PutOptions::default()) {
            Ok(object) => table.received(value.version, &object, &Part { value: 0, offset, length }),
            Err(status) => status,
        }
    }

    #[test]
    fn a_value_is_sealed_only_when_every_byte_has_arrived() {
        let (mut table, value) = (table(), value(10, 300));
        for (offset, length) in [(200, 100), (0, 100), (0, 100), (101, 99)] {
            assert_eq!(write(&mut table, value, offset, length), Status::Ok);
            assert!(table.read(b"key", value).is_none());
            assert!(table.inventory(None, 9).values.is_empty());
        }
        write(&mut table, value, 100, 1);
        assert!(table.read(b"key", value).is_some());
        assert!(table.read(b"other key", value).is_none());
        assert_eq!(table.inventory(None, 9).values, [value]);
    }

    #[test]
    fn revoked_claims_are_refused() {
        let mut table = table();
        table.drop_version(value(11, 1).version);
        let other_master = Value { version: Version { epoch: 8, sequence: 99 }, size: 1 };
        for refused in [value(9, 1), value(11, 1), other_master] {
            assert_eq!(write(&mut table, refused, 0, 1), Status::Revoked);
        }
        assert_eq!(write(&mut table, value(12, 1), 0, 1), Status::Ok);
    }

    #[test]
    fn a_value_dropped_while_it_arrives_is_never_sealed() {
        let (mut table, value) = (table(), value(10, 64));
        let Ok(object) = table.admit(b"key", value, PutOptions::default()) else { panic!("refused") };
        table.drop_version(value.version);
        assert_eq!(
            table.received(value.version, &object, &Part { value: 0, offset: 0, length: 64 }),
            Status::Revoked
        );
        assert!(table.read(b"key", value).is_none());
    }

    #[test]
    fn a_value_dropped_while_it_is_fetched_is_never_sealed() {
        let (mut table, values) = (table(), [value(1, 64), value(2, 64)]);
        table.expect(&values);
        table.drop_version(values[0].version);
        for (value, is_kept) in values.into_iter().zip([false, true]) {
            let memory = table.pool.allocate(64).unwrap();
            let object = Object { key: Box::from(*b"key"), options: PutOptions::default(), memory };
            assert_eq!(table.adopt(value.version, object), is_kept);
            assert_eq!(table.read(b"key", value).is_some(), is_kept);
        }
    }

    #[test]
    fn memory_is_not_reused_while_a_reader_holds_it() {
        let (mut table, first) = (table(), value(10, 1024));
        write(&mut table, first, 0, 1024);
        let reader = table.read(b"key", first);
        table.drop_version(first.version);
        assert_eq!(write(&mut table, value(11, 1), 0, 1), Status::NoSpace);
        assert_eq!(table.pool.lingering_bytes(), 1024);
        drop(reader);
        assert_eq!(table.pool.lingering_bytes(), 0);
        assert_eq!(write(&mut table, value(11, 1), 0, 1), Status::Ok);
    }
}
