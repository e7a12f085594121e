//! A real master, node and client in this process.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use kvferry_auto::{Choice, Transport};
use kvferry_client::{Client, ClientConfig, PutOptions, Wanted};
use kvferry_master::{Eviction, Master, Policy};
use kvferry_memory::{Buffers, Mapping};
use kvferry_node::{DiskConfig, Node, NodeConfig, Storage};
use kvferry_wire::{ErrorKind, Intent, Range, limits};

use super::Cache;
use super::policy::keys;

pub(super) const BLOCK_BYTES: usize = 4096;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Cluster {
    client: Client,
    /// Room for the largest request. Its pages are only committed as they are used.
    memory: Arc<Mapping>,
    _node: Node,
    _master: Master,
}

fn value(block: u32) -> Vec<u8> {
    let mut value = vec![0; BLOCK_BYTES];
    fastrand::Rng::with_seed(block.into()).fill(&mut value);
    value
}

impl Cluster {
    pub(super) fn start(blocks: u32, eviction: Eviction, disk: Option<DiskConfig>) -> Result<Self> {
        let network = crate::network(&Choice { transport: Transport::Local, devices: Vec::new() })?;
        let here = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let master = Master::start(&network, here, Policy { eviction, ..Policy::default() })?;
        let (capacity_bytes, connect_timeout) = (u64::from(blocks) * BLOCK_BYTES as u64, CONNECT_TIMEOUT);
        let config = NodeConfig {
            master: master.address().into(),
            address: here.into(),
            capacity_bytes,
            connect_timeout,
        };
        let node = Node::start_on(&network, config, disk.map_or(Storage::Memory, Storage::WithDisk))?;
        let config = ClientConfig { master: master.address().into(), tenant: String::new(), connect_timeout };
        let memory = Arc::new(Mapping::new(limits::BATCH_KEYS * BLOCK_BYTES as u64)?);
        Ok(Self { client: Client::connect(&network, config)?, memory, _node: node, _master: master })
    }

    fn values(&mut self) -> impl Iterator<Item = &mut [u8]> {
        Arc::get_mut(&mut self.memory).expect("no call is under way").as_mut_slice().chunks_mut(BLOCK_BYTES)
    }

    fn range(blocks: &[u32]) -> impl ExactSizeIterator<Item = Range> + Clone {
        [Range { address: 0, length: (blocks.len() * BLOCK_BYTES) as u64 }].into_iter()
    }

    /// Gives how many leading ones it got.
    fn load(&mut self, blocks: &[u32]) -> Result<usize> {
        let (wanted, buffers) =
            (Wanted::Whole { capacity: BLOCK_BYTES as u64 }, Buffers::of(&self.memory, Self::range(blocks))?);
        let got =
            self.client.get(keys(blocks), vec![wanted; blocks.len()], buffers, Intent::Use, None).wait()?;
        let hits =
            got.into_iter().collect::<Result<Vec<_>, _>>()?.iter().take_while(|got| got.is_some()).count();
        ensure!(
            blocks[..hits].iter().zip(self.values()).all(|(block, got)| *got == value(*block)),
            "a block has wrong bytes"
        );
        Ok(hits)
    }

    fn store(&mut self, blocks: &[u32]) -> Result<()> {
        blocks.iter().zip(self.values()).for_each(|(block, into)| into.copy_from_slice(&value(*block)));
        let buffers = Buffers::of(&self.memory, Self::range(blocks))?;
        let put = self.client.put(
            keys(blocks),
            vec![BLOCK_BYTES as u64; blocks.len()],
            buffers,
            PutOptions::default(),
        );
        // A prompt may be larger than the pool.
        let failure =
            put.wait()?.into_iter().filter_map(Result::err).find(|error| error.kind() != ErrorKind::NoSpace);
        failure.map_or(Ok(()), |error| Err(error.into()))
    }
}

impl Cache for Cluster {
    fn request(&mut self, blocks: &[u32]) -> Result<usize> {
        let found = self
            .client
            .exists(keys(blocks), Intent::Use)
            .wait()?
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?;
        let hits = self.load(&blocks[..found.iter().take_while(|is_there| **is_there).count()])?;
        if hits < blocks.len() {
            self.store(&blocks[hits..])?;
        }
        Ok(hits)
    }
}
