//! The operations that need only the master.

use std::sync::Arc;

use kvferry_link::Call;
use kvferry_wire::{
    Error, ErrorKind, Intent, Keys, Lookup, Message, NodeInfo, Placement, Placements, Remove, Result, Status,
    Statuses, Value,
};
use smallvec::SmallVec;

use crate::batch::{Batch, check_answers};
use crate::{Outcomes, Session};

/// Where one version of a key is, or is to be written.
#[derive(Clone, Debug)]
pub struct Location {
    pub(crate) value: Value,
    pub(crate) holders: SmallVec<[Arc<NodeInfo>; 2]>,
}

impl Location {
    pub fn size(&self) -> u64 {
        self.value.size
    }

    /// The address of each node that has a replica.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.holders.iter().map(|node| node.address.as_str())
    }
}

/// The location of each key that was asked about, or the reason that it has none.
pub(crate) fn locations(mut reply: Placements, asked: usize) -> Result<Vec<Result<Location, Status>>> {
    check_answers(asked, reply.placements.len())?;
    let nodes: Vec<_> = reply.nodes.drain(..).map(Arc::new).collect();
    let locate = |(&Placement { status, value, .. }, indexes): (&Placement, &[u32])| {
        let mut holders = SmallVec::new();
        indexes.iter().for_each(|index| holders.push(nodes[*index as usize].clone()));
        if status == Status::Ok { Ok(Location { value, holders }) } else { Err(status) }
    };
    Ok(reply.iter().map(locate).collect())
}

pub(crate) async fn locate(
    session: &Session,
    call: &Call,
    keys: Keys,
    intent: Intent,
) -> Result<impl ExactSizeIterator<Item = Option<Location>> + use<>> {
    let asked = keys.len();
    let reply = match asked {
        0 => Placements { nodes: Vec::new(), placements: Vec::new(), holders: Vec::new(), has_choice: false },
        _ => session.ask_master(call, Lookup { keys, intent, locate: true }).await?,
    };
    Ok(locations(reply, asked)?.into_iter().map(Result::ok))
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

pub(crate) async fn exists(
    session: &Session,
    call: &Call,
    keys: &Keys,
    intent: Intent,
) -> Result<Outcomes<bool>> {
    ask_about(session, call, keys, |keys| Lookup { keys, intent, locate: false }.into()).await
}

pub(crate) async fn remove(
    session: &Session,
    call: &Call,
    keys: &Keys,
    force: bool,
) -> Result<Outcomes<bool>> {
    ask_about(session, call, keys, |keys| Remove { keys, force }.into()).await
}

/// Sends a request whose answer for each key says whether it was there.
async fn ask_about(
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
            let leased =
                || Error::new(ErrorKind::Leased, "a reader has a lease on the key; wait, or use force");
            batch.settle(
                index,
                if status == Status::Leased { Err(leased()) } else { Ok(status == Status::Ok) },
            );
        }
    }
    Ok(batch.finish(Ok(())))
}
