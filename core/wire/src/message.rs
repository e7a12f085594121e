//! The messages of `wire.fbs` as plain Rust values. Every request gets exactly one reply, and
//! [`Failure`] may take the place of any reply.

use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset};

use crate::body::messages;
use crate::field::Field;
use crate::wire_generated as fb;
use crate::*;

messages! {
    /// The first frame in each direction.
    #[derive(Default)]
    Hello(HelloArgs, body_as_hello) {
        min_version: u16,
        max_version: u16,
        /// From the listener: what it serves.
        role: Option<Role>,
        incarnation: Incarnation,
        /// From the dialler: connections with different lanes want different shards.
        lane: u16,
        /// From the listener: its number for this connection, for [`Retire`].
        connection: u64,
        /// From the listener: the IP addresses on which it has this port.
        addresses: Vec<String>,
        /// From a dialler that has a token: random bytes. It is then answered by [`Challenge`].
        nonce: Vec<u8>,
        /// From a listener that has a token: shows that it does.
        proof: Vec<u8>,
        /// From a dialler whose token is a tenant's: the name of that tenant.
        tenant: String,
    }

    /// The listener's random bytes. The dialler goes on with [`Prove`].
    Challenge(ChallengeArgs, body_as_challenge) { nonce: Vec<u8> }

    /// Shows that the dialler has the token. Answered by the listener's [`Hello`].
    Prove(ProveArgs, body_as_prove) { proof: Vec<u8> }

    /// The request was refused. The connection remains usable.
    Failure(FailureArgs, body_as_failure) { kind: ErrorKind, message: String }

    Done(DoneArgs, body_as_done) { count: u64 }

    /// Answered by [`Done`].
    Ping(PingArgs, body_as_ping) {}

    /// Answered by [`Done`] once these abandoned connections can no longer change any memory.
    Retire(RetireArgs, body_as_retire) { connections: Vec<u64> }

    /// One status for each key or value of the request.
    Statuses(StatusesArgs, body_as_statuses) { statuses: Vec<Status> }

    /// Reads or writes registered memory. Answered by [`Done`].
    ///
    /// The target checks all of `remote`, and not only the stripe, before it moves a byte.
    Transfer(TransferArgs, body_as_transfer) {
        write: bool,
        /// This stripe moves the bytes `start..end` of the descriptor.
        start: u64,
        end: u64,
    } + remote

    /// A [`Transfer`] whose bytes lie end to end in the offered memory, which the target reads or writes by RDMA.
    /// Answered by [`Moved`].
    GatheredTransfer(GatheredTransferArgs, body_as_gathered_transfer) {
        write: bool,
        start: u64,
        end: u64,
        offer: RemoteDescriptor,
    } + remote

    /// A note for the target's program. Answered by [`Done`]. One that is sent again has the same `id`.
    Notify(NotifyArgs, body_as_notify) { id: u64, name: String, text: String }

    /// Answered by [`Done`] with the address of the oldest region that peers may use, or zero.
    FirstRegion(FirstRegionArgs, body_as_first_region) {}

    /// A receiver's next step in a hand-off. Answered by [`HandoffStatus`], or refused with why it has ended.
    ClaimHandoff(ClaimHandoffArgs, body_as_claim_handoff) {
        /// The incarnation in the receiver's hello.
        receiver: Incarnation,
        /// The receiver's number for this hand-off.
        claim: u64,
        name: String,
        /// The digest of the model's configuration and of the cache's layout.
        kind: String,
        step: HandoffStep,
        /// For [`HandoffStep::Read`], the digest of the prompt and the weights.
        prompt: String,
        /// The index of this receiver among those that each take a part of the hand-off.
        reader: u32,
        readers: u32,
    }

    HandoffStatus(HandoffStatusArgs, body_as_handoff_status) {
        /// Whether the request waits in the queue of a prefill server that is working.
        is_queued: bool,
        /// An offer expires unless it is renewed within this time.
        timeout_ms: u64,
        /// For [`HandoffStep::Read`], the sender's own description of its cache.
        description: String,
    }

    /// Answered by [`HandoffEvents`] when there are events after `acknowledged`, or after a while with none.
    PollHandoffs(PollHandoffsArgs, body_as_poll_handoffs) { receiver: Incarnation, acknowledged: u64 }

    HandoffEvents(HandoffEventsArgs, body_as_handoff_events) { events: Vec<HandoffEvent> }

    /// Answered by [`Placements`] with `locate`, and otherwise by [`Statuses`].
    Lookup(LookupArgs, body_as_lookup) {
        keys: Keys,
        intent: Intent,
        locate: bool,
        /// The client sends a [`Prompt`] for each request, so this lookup is not counted as one.
        is_reported: bool,
    }

    /// Says how many of one prompt's tokens came from where. Answered by [`Done`].
    Prompt(PromptArgs, body_as_prompt) {
        /// The tenant's.
        prefix: Vec<u8>,
        model: String,
        /// The engine's own cache had these.
        in_engine: u32,
        served: u32,
        /// The store had these, and they were computed all the same.
        too_slow: u32,
        missed: u32,
        /// One for each whole block of the missed tokens, from which the master tells why they were missed.
        keys: Keys,
        block_tokens: u32,
    }

    /// Asks for a slice of the keys that [`RemoveMatching`] would remove. Answered by [`KeyList`].
    ListKeys(ListKeysArgs, body_as_list_keys) {
        prefix: Vec<u8>,
        /// If it is empty, every key matches.
        pattern: String,
        /// Zero, or the `next` of the last answer.
        cursor: u32,
    }

    /// Keys without their prefix, and their values' sizes. `next` is zero after the last slice.
    KeyList(KeyListArgs, body_as_key_list) { keys: Keys, sizes: Vec<u64>, next: u32 }

    /// Asks for versions and nodes to write values to. Answered by [`Placements`].
    #[derive(Default)]
    Claim(ClaimArgs, body_as_claim) {
        keys: Keys,
        sizes: Vec<u64>,
        replace: bool,
        replicas: u8,
        pin: Pin,
        /// Nodes to try first, by name, as `host:port` or as `host`.
        prefer: Vec<String>,
        /// Nodes to use only if no other has room. The first is the last resort.
        avoid: Vec<NodeId>,
        /// The writer will have given up after this long.
        timeout_ms: u64,
        /// None, or the group of each key. An empty name is no group.
        groups: Keys,
        /// The upper half is that of the incarnation in the client's hello, and the lower counts its claims.
        writer: u64,
        /// The writer's host, as in [`Join`].
        machine: u64,
        network: u64,
        /// Values that were said to exist, and that no holder confirmed. They are written again.
        unreadable: Vec<Version>,
        /// How long a soft pin lasts. Zero leaves that to the master.
        soft_pin_ms: u64,
    }

    Placements(PlacementsArgs, body_as_placements) {
        nodes: Vec<NodeInfo>,
        placements: Vec<Placement>,
        /// Indexes into `nodes`: the first placement's holders, then the second's, and so on.
        holders: Vec<u32>,
        /// For a claim: if a node stalls, there is another to turn to.
        has_choice: bool,
        /// The positions in `holders`, in rising order, of those that have the value only on their disk.
        on_disk: Vec<u32>,
    }

    /// Ends claims. Answered by [`Statuses`].
    Commit(CommitArgs, body_as_commit) {
        versions: Vec<Version>,
        /// For each claim, bit n is set if its nth holder has the whole value. Zero gives the claim up.
        landed: Vec<u16>,
    }

    /// Gives up these claims, and those of a [`Claim`] by `writer` whose reply it has not seen, even if that comes
    /// later. Answered by [`Statuses`].
    Abort(AbortArgs, body_as_abort) { writer: u64, versions: Vec<Version> }

    /// Answered by [`Statuses`] once the values can no longer be read.
    Remove(RemoveArgs, body_as_remove) { keys: Keys, force: bool }

    /// Answered by [`Done`] with the number of keys removed.
    RemoveAll(RemoveAllArgs, body_as_remove_all) { prefix: Vec<u8>, force: bool }

    /// As [`RemoveAll`], for the keys in which a regular expression occurs after the prefix.
    RemoveMatching(RemoveMatchingArgs, body_as_remove_matching) { prefix: Vec<u8>, pattern: String, force: bool }

    /// Answered by [`Nodes`].
    ListNodes(ListNodesArgs, body_as_list_nodes) {}

    Nodes(NodesArgs, body_as_nodes) { nodes: Vec<NodeInfo> }

    /// Answered by [`Report`].
    Inspect(InspectArgs, body_as_inspect) {}

    /// What `kvferry status --json` prints.
    Report(ReportArgs, body_as_report) { json: String }

    /// Sets a tenant's quota, or with zero bytes unsets it. Answered by [`Done`] once the next master would know.
    SetQuota(SetQuotaArgs, body_as_set_quota) { tenant: String, bytes: u64 }

    /// Reads or writes parts of values on a node. Answered by [`Served`].
    ///
    /// A write's payload holds every part. The reply to a read holds those of the values that are `Ok`.
    /// A read with no parts only asks whether the node has the values.
    #[derive(Default)]
    Access(AccessArgs, body_as_access) {
        node: NodeId,
        write: bool,
        pin: Pin,
        keys: Keys,
        values: Vec<Value>,
        parts: Vec<Part>,
        /// In place of a payload: the node moves the bytes by RDMA, and answers with [`Moved`].
        offer: Option<RemoteDescriptor>,
        /// In place of a payload: the client copies through the node's pool. Answered by [`Extents`].
        mapped: bool,
        /// For a write: how many replicas were asked for. The node tells the next master.
        replicas: u8,
    }

    Served(ServedArgs, body_as_served) {
        /// One for each value.
        statuses: Vec<Status>,
    }

    /// Comes before a reply that takes long, to show that the peer is at work.
    Progress(ProgressArgs, body_as_progress) {}

    Moved(MovedArgs, body_as_moved) {
        statuses: Vec<Status>,
        /// Offered rails that the node has lost. Their packets may still arrive, until the client closes them.
        closed: Vec<u32>,
        /// The bytes were not all moved, and should come as a payload instead.
        declined: bool,
    }

    /// Answered by [`Ports`]. It also says that the rails between the two are still wanted.
    ExchangePorts(ExchangePortsArgs, body_as_exchange_ports) { from: Incarnation }

    /// `count` includes the ports that are down, which have no ends.
    Ports(PortsArgs, body_as_ports) { from: Incarnation, count: u8, ends: Vec<RailEnd> }

    /// Asks for the other end of a rail. Answered by [`QpConnected`].
    ConnectQp(ConnectQpArgs, body_as_connect_qp) {
        from: Incarnation,
        rail: u32,
        dialler: RailEnd,
        listener: RailEnd,
        queue: QueueEnd,
        /// Rails to close first, as for [`Disconnect`].
        closed: Vec<u32>,
        /// Tells apart the rails between two ports. Zero is a primary rail, of which a port has one for each peer.
        index: u8,
    }

    /// No queue means that these endpoints already have such a rail.
    QpConnected(QpConnectedArgs, body_as_qp_connected) { queue: Option<QueueEnd> }

    /// Answered by [`Done`] once nothing that was sent on these rails can change any memory.
    Disconnect(DisconnectArgs, body_as_disconnect) { from: Incarnation, rails: Vec<u32> }

    /// Asks for the keys to registered memory. Answered by [`Grants`], which leave out what has none.
    Resolve(ResolveArgs, body_as_resolve) { ranges: Vec<Range> }

    /// They hold until a later generation is announced.
    Grants(GrantsArgs, body_as_grants) { generation: u64, windows: Vec<RemoteMr> }

    /// A write whose stripe the target copies from `sources` in the asker's process. Answered by [`Done`] or
    /// [`Declined`]. The other fields are as in [`Transfer`].
    Pull(PullArgs, body_as_pull) { start: u64, end: u64, sources: Vec<Range> } + remote

    /// Keeps the ranges registered until [`Release`], while the asker copies its stripe from them. Answered by
    /// [`Extents`] or [`Declined`].
    Hold(HoldArgs, body_as_hold) {
        start: u64,
        end: u64,
        /// The target may lay the stripe end to end first. The extents then say where, and are otherwise empty.
        packed: bool,
    } + remote

    /// Asks for the node's pool. Answered by [`Declined`], or by [`Done`] and then a byte with the descriptor.
    Share(ShareArgs, body_as_share) {}

    /// Where in the pool the parts of the `Ok` values are. They are the client's until [`Release`], or until
    /// it closes the connection. A value that needs no writing `Exists`.
    #[derive(Default)]
    Extents(ExtentsArgs, body_as_extents) {
        statuses: Vec<Status>,
        extents: Vec<Range>,
        /// So many bytes from the pool's start have their pages, and so can be page-locked.
        committed: u64,
    }

    /// The copy is complete. The answer shows that the memory was held throughout: [`Done`] from an engine, and
    /// [`Served`] from a node. After a spliced payload it is always [`Done`]. A read from a node's pool gets none.
    Release(ReleaseArgs, body_as_release) {}

    /// The bytes must go as a payload: this time, or with `lasting` always.
    Declined(DeclinedArgs, body_as_declined) { reason: String, lasting: bool }

    /// Answered by [`Done`]. The client then sends a byte with a pidfd of its process.
    WatchProcess(WatchProcessArgs, body_as_watch_process) {}

    /// From a watched client that has [`Extents`], before and after its GPU touches them. It gets no answer. If the
    /// connection ends in between, the node keeps the extents until that process has exited.
    GpuAccess(GpuAccessArgs, body_as_gpu_access) { is_running: bool }

    /// A [`Transfer`] between two GPUs of one host. The end that has the source sends an [`IpcOffer`]: the target at
    /// once, or the initiator after the target's [`Done`]. Either end may send [`Declined`] in place of any message.
    IpcTransfer(IpcTransferArgs, body_as_ipc_transfer) {
        write: bool,
        start: u64,
        end: u64,
        /// Tells the initiator's process from others, since CUDA IPC does not work within one.
        process: Incarnation,
    } + remote

    /// The source of an [`IpcTransfer`], which stays allocated until [`Release`]. A target answers that with [`Done`].
    IpcOffer(IpcOfferArgs, body_as_ipc_offer) {
        start: u64,
        end: u64,
        exporter: Incarnation,
        /// Those that the source lies in.
        allocations: Vec<Range>,
        /// The driver's number for each. Other memory at the same address has another.
        ids: Vec<u64>,
    } + source

    /// Asks for one of an offer's allocations, by its index. Answered by [`IpcHandle`].
    IpcImport(IpcImportArgs, body_as_ipc_import) {
        allocation: u32,
        /// Also asks for a socket. The exporter shuts that when its memory must be unmapped, and the importer closes it
        /// when it has done so.
        needs_revocation: bool,
    }

    /// If it is empty, a byte with the allocation's file descriptor follows. One with the socket comes last.
    IpcHandle(IpcHandleArgs, body_as_ipc_handle) { handle: Vec<u8> }

    /// Answered by [`Configuration`].
    Configure(ConfigureArgs, body_as_configure) {}

    /// What the master asks of a node that is starting.
    Configuration(ConfigurationArgs, body_as_configuration) {
        /// The directory for a node that has no disk of its own. It may be empty.
        disk: String,
        /// Zero leaves the size to the node.
        disk_bytes: u64,
    }

    /// Answered by [`Joined`], or refused as `NotFound` if the node must first drop its values.
    #[derive(Default)]
    Join(JoinArgs, body_as_join) {
        node: NodeInfo,
        capacity: u64,
        /// The master that this node last belonged to, or zero if it has no values.
        last_epoch: u64,
        /// The expulsions that this node has been told of.
        expelled: Vec<NodeId>,
        /// The last master whose removals this node has caught up with. Zero if it has no values.
        current_epoch: u64,
        /// The last master that this node knows to have removed anything.
        removal_epoch: u64,
        /// That of its kvferry, for people.
        version: String,
        /// What its disk goes by from now on, or zero. It is drawn like a node's id, and can be expelled like one.
        disk: NodeId,
        /// What that disk went by when it last caught up, with the master `current_epoch`, if the node is new.
        inherited_disk: NodeId,
        /// Its kernel's boot and its network namespace. Zero if unknown.
        machine: u64,
        network: u64,
        /// Since it last caught up, it has never gone long enough without an answer for a master to serve unseen.
        is_continuous: bool,
        /// The size of the largest value that its disk takes.
        largest_spill: u64,
        /// It has been out of touch for a TTL, so it may have been expelled.
        has_lapsed: bool,
        /// What its pool file goes by from now on, or zero. It is drawn and expelled as a disk's name is.
        pool: NodeId,
        /// What that file went by when it last caught up, with the master `pool_epoch`, if the node is new.
        inherited_pool: NodeId,
        pool_epoch: u64,
    }

    Joined(JoinedArgs, body_as_joined) {
        epoch: u64,
        /// No claim with a lower sequence may be written any more.
        floor: u64,
        /// A node out of touch for this long is expelled, and must stop serving.
        ttl_ms: u64,
        /// The master cannot vouch for the node's values. It may list them only if it was still continuous
        /// `uptime_ms` ago.
        needs_continuity: bool,
        uptime_ms: u64,
        /// An evicted value waits for the disk, however slow that is.
        requires_spill: bool,
        /// The node may list the values of its `inherited_pool`. Otherwise it must drop them first.
        takes_pool: bool,
    }

    /// Some of the values that a joining node holds. Answered by [`Done`].
    Inventory(InventoryArgs, body_as_inventory) {
        node: NodeId,
        keys: Keys,
        values: Vec<Value>,
        pins: Vec<Pin>,
        /// How many replicas were asked for of each value.
        replicas: Vec<u8>,
        on_disk: bool,
    }

    /// A node's heartbeat. Answered by [`Orders`] when there are some or a beat has passed, and refused as
    /// `NotFound` if the node is no member.
    #[derive(Default)]
    Poll(PollArgs, body_as_poll) {
        node: NodeId,
        epoch: u64,
        capacity: u64,
        /// The `position` of the last orders that were carried out.
        obeyed: u64,
        /// The `fencing` of those orders.
        fencing: u64,
        /// The number of the last replication task that the node has taken on.
        replication: u64,
        /// Of values, for clients, since the node started.
        sent_bytes: u64,
        received_bytes: u64,
        /// If it is another than before, the earlier one has been given up and may still have removed values.
        disk: NodeId,
    }

    Orders(OrdersArgs, body_as_orders) {
        drops: Vec<Version>,
        /// How many drops this master has sent this node, these included.
        position: u64,
        floor: u64,
        /// Nodes expelled since the last orders.
        expelled: Vec<NodeId>,
        /// Grows with each expulsion, and with each change of `removal_epoch`.
        fencing: u64,
        /// The last master that is known to have removed anything.
        removal_epoch: u64,
        /// With these drops the node has caught up with this master's removals.
        is_current: bool,
        /// To be begun after the drops.
        replication: Option<ReplicationTask>,
        /// What to do with each of the `drops`. Only a node with a disk is told to spill or promote.
        moves: Vec<Move>,
    }

    /// Ends a replication task, with the values that the node now has. Answered by [`Done`].
    Copied(CopiedArgs, body_as_copied) { node: NodeId, epoch: u64, replication: u64, versions: Vec<Version> }

    /// The node wants no new values, and its own moved to others. Answered by [`Draining`].
    Drain(DrainArgs, body_as_drain) { node: NodeId }

    /// `stranded` counts the values that only leaving nodes have, and that no other has room for.
    Draining(DrainingArgs, body_as_draining) { is_done: bool, stranded: u64 }

    /// Values that the node's disk no longer has, or never took. Answered by [`Done`].
    Lost(LostArgs, body_as_lost) { node: NodeId, epoch: u64, keys: Keys, versions: Vec<Version> }

    /// Has the master dial the address that this member announces. Answered by [`Done`] if it finds it there.
    CallBack(CallBackArgs, body_as_call_back) { node: NodeId }

    /// The node has stopped serving for good. Answered by [`Done`].
    Leave(LeaveArgs, body_as_leave) { node: NodeId }

    /// Answered by [`Rails`].
    ListRails(ListRailsArgs, body_as_list_rails) {
        /// Asks for each GPU with each of its nearest ports, as `mlx5_0/gpu3`, in place of the ports alone.
        with_gpus: bool,
    }

    /// The RDMA ports that trials can take. `id` is the process's name in trials, and nowhere else.
    Rails(RailsArgs, body_as_rails) { id: NodeId, ports: Vec<String> }

    /// Has samples sent to the peers. Answered by [`Tried`].
    Trial(TrialArgs, body_as_trial) {
        peers: Vec<NodeInfo>,
        /// One of the names in the sender's [`Rails`], or empty for TCP.
        port: String,
        /// Zero makes it a probe, which only finds whether the ways work. Any other has one peer.
        duration_ms: u64,
        /// A way that is silent for this long has failed.
        patience_ms: u64,
    }

    /// One outcome for each peer.
    Tried(TriedArgs, body_as_tried) { outcomes: Vec<Outcome> }

    /// A piece of the trials' sequence of bytes. Answered by [`Done`] with the number that arrived wrong.
    Sample(SampleArgs, body_as_sample) {
        to: NodeId,
        start: u32,
        bytes: u64,
        /// Offered samples of one lane take turns in the receiver's memory.
        lane: u8,
        compare: bool,
        /// In place of a payload: the receiver reads the bytes by RDMA.
        offer: Option<RemoteDescriptor>,
    }
}

impl From<&Error> for Message {
    fn from(error: &Error) -> Self {
        Failure { kind: error.kind(), message: error.to_string() }.into()
    }
}

impl Placements {
    /// Each placement with its holders.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Placement, &[u32])> {
        let mut rest = &self.holders[..];
        self.placements.iter().map(move |placement| {
            (placement, rest.split_off(..usize::from(placement.holders)).expect("holders were counted"))
        })
    }
}

impl Notify {
    pub fn bytes(&self) -> u64 {
        (self.name.len() + self.text.len()) as u64
    }
}

impl Access {
    /// A read of no parts, which only asks whether the node has these values.
    pub fn read(node: NodeId, keys: Keys, values: Vec<Value>) -> Self {
        Self { node, keys, values, ..Self::default() }
    }

    /// Of one item for each part, returns those whose value is `Ok`.
    pub fn present<T>(&self, statuses: &[Status], items: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
        let is_there = |part: &Part| statuses[part.value as usize] == Status::Ok;
        self.parts.iter().zip(items).filter_map(move |(part, item)| is_there(part).then_some(item))
    }

    /// The length of the parts whose values are `Ok`.
    pub fn bytes_with(&self, statuses: &[Status]) -> u64 {
        self.present(statuses, self.parts.iter()).map(|part| part.length).sum()
    }

    /// Where each part is, with the parts laid end to end.
    pub fn part_bytes(&self) -> impl Iterator<Item = std::ops::Range<u64>> {
        self.parts.iter().scan(0, |at, part| Some(std::mem::replace(at, *at + part.length)..*at))
    }
}

impl Lookup {
    pub fn new(keys: Keys, intent: Intent, locate: bool) -> Self {
        Self { keys, intent, locate, is_reported: false }
    }
}

impl Claim {
    /// That of a plain put, with one replica anywhere.
    pub fn new(keys: Keys, sizes: Vec<u64>, timeout_ms: u64) -> Self {
        Self { keys, sizes, replicas: 1, timeout_ms, ..Self::default() }
    }
}

impl Join {
    /// That of a node with no past, which only holds values.
    pub fn new(node: NodeInfo, capacity: u64) -> Self {
        Self { node, capacity, ..Self::default() }
    }
}

impl Poll {
    /// The first of a membership.
    pub fn new(node: NodeId, epoch: u64, capacity: u64) -> Self {
        Self { node, epoch, capacity, ..Self::default() }
    }
}
