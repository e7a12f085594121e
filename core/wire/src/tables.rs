//! The tables of `wire.fbs` that are parts of messages.

use std::net::Ipv6Addr;

use flatbuffers::{FlatBufferBuilder, WIPOffset};

use crate::field::{Field, tables};
use crate::wire_generated as fb;
use crate::*;

tables! {
    /// One address of one active RDMA port.
    RailEnd(RailEndArgs) {
        /// The port's place among its endpoint's, for the whole life of that.
        port: u8,
        name: String,
        kind: GidKind,
        gid: Ipv6Addr,
        gid_index: u8,
        /// How many leading bits of the GID name its subnet.
        prefix_bits: u8,
        lid: u16,
        /// In bytes.
        mtu: u16,
        /// How many READs it handles at once.
        reads: u8,
        megabits: u32,
        /// The user has pinned another GID.
        ruled_out: bool,
        /// The NUMA node of its device, or 0 if that is not known.
        numa_node: u8,
        /// How many queue pairs it takes to fill the port.
        queue_pairs: u8,
    }

    /// One end's queue pair.
    QueueEnd(QueueEndArgs) {
        number: u32,
        first_packet: u32,
        /// A page that holds nothing, for proofs and heartbeats.
        scratch: u64,
        scratch_key: u32,
        /// Of this end's keys.
        generation: u64,
    }

    /// Memory that a peer's device may reach.
    RemoteMr(RemoteMrArgs) {
        address: u64,
        length: u64,
        writable: bool,
        /// Zero for host memory. Each GPU has a number of its own.
        gpu: u8,
        /// For each port.
        keys: Vec<u32>,
        /// How far it is from each port.
        distances: Vec<u8>,
    }

    /// A caller's buffers, open to the peer for one request.
    RemoteDescriptor(RemoteDescriptorArgs) {
        from: Incarnation,
        /// The only rails that may be used. Closing them takes the offer back.
        rails: Vec<u32>,
        windows: Vec<RemoteMr>,
        /// End to end, they match the request's parts.
        ranges: Vec<Range>,
    }

    /// Has a node copy values from others. It is in every answer to a poll until the node has taken it on.
    ReplicationTask(ReplicationTaskArgs) {
        /// These grow from one task of a node to its next.
        number: u64,
        keys: Keys,
        values: Vec<Value>,
        pins: Vec<Pin>,
        replicas: Vec<u8>,
        /// For each value, the index in `nodes` of one that has it.
        sources: Vec<u32>,
        nodes: Vec<NodeInfo>,
        /// For each value, [`Move::Spill`] if it goes to the disk, and otherwise [`Move::Promote`].
        moves: Vec<Move>,
    }

    /// A change to one hand-off.
    #[derive(Default)]
    HandoffEvent(HandoffEventArgs) {
        sequence: u64,
        claim: u64,
        /// The prompt's next blocks in the sender's cache, if any.
        blocks: Vec<u64>,
        /// Layers that are now computed in the blocks that were named last.
        layers: Vec<u32>,
        /// Why the hand-off has ended, if it has.
        failure: String,
        /// For each of `blocks`, which part of the prompt it holds.
        places: Vec<u64>,
    }

    /// What a trial found on the way to one peer.
    #[derive(Default)]
    Outcome(OutcomeArgs) {
        /// Empty if the way works.
        failure: String,
        /// The two ends of an RDMA rail, in words.
        path: String,
        timed_bytes: u64,
        microseconds: u64,
        compared_bytes: u64,
        wrong_bytes: u64,
        /// The line rate of an RDMA rail's slower port.
        megabits: u32,
    }
}
