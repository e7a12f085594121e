//! The operations that need only the master.

use std::sync::Arc;

use kvferry_rpc::Call;
use kvferry_wire::limits::check_answers;
use kvferry_wire::{
    Error, ErrorKind, Intent, Keys, Lookup, Message, NodeInfo, Placement, Placements, Result, Status,
    Statuses, Value,
};
use smallvec::SmallVec;

use crate::batch::Batch;
use crate::{Outcomes, Session};

const LEASED: &str = "a reader has a lease on the key; wait, or use force";

/// Where one version of a key is, or is to be written.
#[derive(Clone, Debug)]
pub struct Location {
    pub(crate) value: Value,
    pub(crate) holders: SmallVec<[Arc<NodeInfo>; 2]>,
    /// Bit n is set if the nth holder, in the master's order, has the value only on its disk.
    on_disk: u16,
}

impl Location {
    pub fn size(&self) -> u64 {
        self.value.size
    }

    /// The address of each node that has a replica.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.holders.iter().map(|node| node.address.as_str())
    }

    /// Whether each of those has it only on its disk.
    pub fn on_disk(&self) -> impl Iterator<Item = bool> {
        (0..self.holders.len()).map(|holder| self.on_disk >> holder & 1 == 1)
    }

    /// The name that each of those was given, or else its address.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.holders.iter().map(|node| if node.name.is_empty() { &*node.address } else { &*node.name })
    }
}

/// The status of each key that was asked about, with a location that may have no holders.
pub(crate) fn locations(mut reply: Placements, asked: usize) -> Result<Vec<(Status, Location)>> {
    check_answers(asked, reply.placements.len())?;
    let nodes: Vec<_> = reply.nodes.drain(..).map(Arc::new).collect();
    let (mut position, mut on_disks) = (0, reply.on_disk.iter().peekable());
    let locate = |(&Placement { status, value, .. }, indexes): (&Placement, &[u32])| {
        let (mut holders, mut on_disk) = (SmallVec::new(), 0);
        for index in indexes {
            on_disk |= u16::from(on_disks.next_if_eq(&&position).is_some()) << holders.len();
            holders.push(nodes[*index as usize].clone());
            position += 1;
        }
        (status, Location { value, holders, on_disk })
    };
    Ok(reply.iter().map(locate).collect())
}

pub(crate) async fn locate(
    session: &Session,
    call: &Call,
    keys: Keys,
    intent: Intent,
) -> Result<Vec<Option<Location>>> {
    let asked = keys.len();
    if asked == 0 {
        return Ok(Vec::new());
    }
    let reply = session.ask_master(call, Lookup::new(keys, intent, true)).await?;
    let found = locations(reply, asked)?.into_iter();
    Ok(found.map(|(status, location)| (status == Status::Ok).then_some(location)).collect())
}

pub(crate) async fn locate_all(
    session: &Session,
    call: &Call,
    keys: &Keys,
    intent: Intent,
) -> Result<Outcomes<Option<Location>>> {
    let mut batch = Batch::new(session, keys)?;
    let open = batch.open();
    let found = locate(session, call, batch.qualified(&open), intent).await?;
    open.into_iter().zip(found).for_each(|(index, location)| batch.settle(index, Ok(location)));
    Ok(batch.finish(Ok(())))
}

/// Sends a request whose answer for each key says whether it was there.
pub(crate) async fn ask_about(
    session: &Session,
    call: &Call,
    keys: &Keys,
    request: impl FnOnce(Keys) -> Message,
) -> Result<Outcomes<bool>> {
    let mut batch = Batch::new(session, keys)?;
    let open = batch.open();
    if !open.is_empty() {
        let Statuses { statuses } = session.ask_master(call, request(batch.qualified(&open))).await?;
        check_answers(open.len(), statuses.len())?;
        for (index, status) in open.into_iter().zip(statuses) {
            let result = match status {
                Status::Leased => Err(Error::new(ErrorKind::Leased, LEASED)),
                status => Ok(status == Status::Ok),
            };
            batch.settle(index, result);
        }
    }
    Ok(batch.finish(Ok(())))
}
