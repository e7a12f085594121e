//! A real master, node and client in this process.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use kvferry_auto::{Choice, Transport};
use kvferry_client::{Client, ClientConfig, Fetched, PutOptions};
use kvferry_master::{Eviction, Master, Policy};
use kvferry_memory::{Buffers, Mapping};
use kvferry_node::{Node, NodeConfig};
use kvferry_wire::{ErrorKind, Intent, Range};

use super::Cache;
use super::policy::keys;

const BLOCK_BYTES: usize = 512;
/// As many as a fetch returns at once.
const FETCHED_BLOCKS: usize = 256;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Cluster {
    client: Client,
    _node: Node,
    _master: Master,
}

fn value(block: u32) -> Vec<u8> {
    let mut value = vec![0; BLOCK_BYTES];
    fastrand::Rng::with_seed(block.into()).fill(&mut value);
    value
}

impl Cluster {
    pub(super) fn start(blocks: u32, eviction: Eviction) -> Result<Self> {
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
        let node = Node::start(&network, config)?;
        let config = ClientConfig { master: master.address().into(), tenant: String::new(), connect_timeout };
        Ok(Self { client: Client::connect(&network, config)?, _node: node, _master: master })
    }

    /// Gives how many leading ones it got.
    fn load(&self, blocks: &[u32]) -> Result<usize> {
        let mut hits = 0;
        for some in blocks.chunks(FETCHED_BLOCKS) {
            for (block, fetched) in some.iter().zip(self.client.fetch(keys(some), Intent::Use).wait()?) {
                let Some(Fetched::Value(bytes)) = fetched? else { return Ok(hits) };
                ensure!(bytes == value(*block), "block {block} came back with wrong bytes");
                hits += 1;
            }
        }
        Ok(hits)
    }

    fn store(&self, blocks: &[u32]) -> Result<()> {
        let bytes: Vec<_> = blocks.iter().flat_map(|block| value(*block)).collect();
        let mut memory = Mapping::new(bytes.len() as u64)?;
        memory.as_mut_slice()[..bytes.len()].copy_from_slice(&bytes);
        let buffers =
            Buffers::of(&Arc::new(memory), [Range { address: 0, length: bytes.len() as u64 }].into_iter())?;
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
