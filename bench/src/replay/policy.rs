//! The master's own directory, with no socket, no clock and a node that holds nothing.

use anyhow::{Result, anyhow};
use kvferry_master::{Directory, Eviction, Past, Policy, Ticket};
use kvferry_wire::{
    Claim, Commit, Intent, Join, Joined, Keys, Lookup, Message, NodeId, NodeInfo, Orders, Placements, Poll,
    Status, Statuses,
};

use super::Cache;

const BLOCK_BYTES: u64 = 64;
const EPOCH: u64 = 1;
const NODE: NodeId = NodeId(1);
const ASKED: Ticket = Ticket(0);
const POLLED: Ticket = Ticket(1);

pub(super) struct PolicyAlone {
    pub(super) directory: Directory,
    capacity: u64,
}

/// The first byte of each says that its tenant has no name.
pub(super) fn keys(blocks: &[u32]) -> Keys {
    let mut keys = Keys::default();
    blocks.iter().for_each(|block| keys.push(&[0], &block.to_le_bytes()));
    keys
}

impl PolicyAlone {
    pub(super) fn new(blocks: u32, eviction: Eviction) -> Result<Self> {
        let directory =
            Directory::new(EPOCH, Policy { eviction, charges_keys: false, ..Policy::default() }, &Past::None);
        let mut alone = Self { directory, capacity: u64::from(blocks) * BLOCK_BYTES };
        let node = NodeInfo { id: NODE, address: "replay:1".into(), ..Default::default() };
        alone.ask::<Joined>(Join::new(node, alone.capacity))?;
        alone.poll(0);
        Ok(alone)
    }

    pub(super) fn put(&mut self, keys: Keys, size: u64) -> Result<()> {
        let sizes = vec![size; keys.len()];
        let claim = Claim::new(keys, sizes, 1);
        let Placements { placements, .. } = self.ask(claim)?;
        let versions: Vec<_> =
            placements.iter().filter(|it| it.status == Status::Ok).map(|it| it.value.version).collect();
        self.ask::<Statuses>(Commit { landed: vec![1; versions.len()], versions }).map(drop)
    }

    fn ask<Reply: TryFrom<Message, Error = Message>>(
        &mut self,
        request: impl Into<Message>,
    ) -> Result<Reply> {
        self.directory.handle(0, ASKED, request.into());
        loop {
            match self.directory.poll_reply() {
                Some((ASKED, reply)) => {
                    return reply.try_into().map_err(|other| anyhow!("the directory says {other:?}"));
                }
                Some((_, Message::Orders(Orders { position, .. }))) => self.poll(position),
                _ => self.directory.advance(0),
            }
        }
    }

    fn poll(&mut self, obeyed: u64) {
        self.directory.handle(0, POLLED, Poll { obeyed, ..Poll::new(NODE, EPOCH, self.capacity) }.into());
    }
}

impl Cache for PolicyAlone {
    fn request(&mut self, blocks: &[u32]) -> Result<usize> {
        let Statuses { statuses } = self.ask(Lookup::new(keys(blocks), Intent::Use, false))?;
        let hits = statuses.iter().take_while(|status| **status == Status::Ok).count();
        self.ask::<Placements>(Lookup::new(keys(&blocks[..hits]), Intent::Use, true))?;
        self.put(keys(&blocks[hits..]), BLOCK_BYTES).map(|()| hits)
    }
}
