//! One message of each type, as the frames in `frames.txt` hold it. A field that a frame lacks has its default.

use kvferry_wire::*;

const VERSION: Version = Version { epoch: 1_700_000_000_000_000_000, sequence: 42 };
const VALUE: Value = Value { version: VERSION, size: 4096 };
const RANGE: Range = Range { address: 0x7f00_0000_1000, length: 4096 };
const FROM: Incarnation = Incarnation(0x0123_4567_89ab_cdef);
const NODE: NodeId = NodeId(0xfedc_ba98_7654_3210);

fn keys() -> Keys {
    ["\0key"].into_iter().collect()
}

fn node() -> NodeInfo {
    NodeInfo { id: NODE, address: "[2001:db8::1]:7000".into(), beside_master: true, name: String::new() }
}

fn end() -> RailEnd {
    RailEnd {
        port: 1,
        name: "mlx5_0:1".into(),
        kind: GidKind::RoceV2,
        gid: "::ffff:192.0.2.1".parse().unwrap(),
        gid_index: 3,
        prefix_bits: 120,
        lid: 5,
        mtu: 1024,
        reads: 16,
        megabits: 400_000,
        ruled_out: true,
        numa_node: 1,
        queue_pairs: 2,
    }
}

fn queue() -> QueueEnd {
    QueueEnd { number: 17, first_packet: 18, scratch: 19, scratch_key: 20, generation: 21 }
}

fn window() -> RemoteMr {
    RemoteMr {
        address: RANGE.address,
        length: 8192,
        writable: true,
        gpu: 1,
        keys: vec![9],
        distances: vec![2],
    }
}

fn hello() -> Hello {
    Hello {
        min_version: 1,
        max_version: 1,
        role: Some(Role::Node),
        incarnation: FROM,
        lane: 2,
        connection: 3,
        addresses: vec!["192.0.2.1".into()],
        nonce: vec![],
        proof: vec![],
        tenant: String::new(),
    }
}

fn access() -> Access {
    Access {
        node: NODE,
        write: true,
        pin: Pin::Hard,
        keys: keys(),
        values: vec![VALUE],
        parts: vec![Part { value: 0, offset: 0, length: 4096 }],
        offer: Some(RemoteDescriptor {
            from: FROM,
            rails: vec![4],
            windows: vec![window()],
            ranges: vec![RANGE],
        }),
        mapped: true,
        replicas: 0,
    }
}

fn claim() -> Claim {
    Claim {
        replace: true,
        replicas: 2,
        pin: Pin::Soft,
        prefer: vec!["host".into()],
        avoid: vec![NODE],
        groups: ["\0group"].into_iter().collect(),
        ..Claim::new(keys(), vec![4096], 30_000)
    }
}

fn joined() -> Joined {
    Joined {
        epoch: 7,
        floor: 8,
        ttl_ms: 9,
        needs_continuity: false,
        uptime_ms: 0,
        requires_spill: false,
        takes_pool: false,
    }
}

fn join() -> Join {
    Join { last_epoch: 7, expelled: vec![NODE], ..Join::new(node(), 1 << 36) }
}

fn poll() -> Poll {
    Poll { obeyed: 9, fencing: 10, ..Poll::new(NODE, 7, 8) }
}

fn inventory() -> Inventory {
    Inventory {
        on_disk: false,
        node: NODE,
        keys: keys(),
        values: vec![VALUE],
        pins: vec![Pin::Soft],
        replicas: vec![1],
    }
}

fn orders() -> Orders {
    Orders {
        moves: vec![Move::Drop],
        drops: vec![VERSION],
        position: 1,
        floor: 2,
        expelled: vec![NODE],
        fencing: 3,
        removal_epoch: 0,
        is_current: false,
        replication: None,
    }
}

fn replication() -> ReplicationTask {
    let (values, pins, nodes) = (vec![VALUE], vec![Pin::Hard], vec![node()]);
    ReplicationTask {
        number: 5,
        keys: keys(),
        values,
        pins,
        replicas: vec![2],
        sources: vec![0],
        nodes,
        moves: vec![Move::Promote],
    }
}

fn outcome() -> Outcome {
    let (failure, path) = ("why".into(), "here to there".into());
    Outcome {
        failure,
        path,
        timed_bytes: 1,
        microseconds: 2,
        compared_bytes: 3,
        wrong_bytes: 4,
        megabits: 400_000,
    }
}

fn paged(order: Order) -> Descriptor {
    let lanes = [0, 4096].map(|offset| Lane { base: RANGE.address + offset, stride: 8192, size: 4096 });
    Descriptor::paged(lanes.into(), vec![7, 2, 3], order).unwrap()
}

/// In the order of the frames.
pub fn all() -> Vec<Message> {
    use Status::*;
    let statuses = || vec![Ok, Missing, Exists, Busy, NoSpace, Revoked, Leased];
    let placements = vec![Placement { status: Ok, value: VALUE, holders: 1 }, Placement::nowhere(Busy)];
    vec![
        hello().into(),
        Failure { kind: ErrorKind::NoSpace, message: "no room".into() }.into(),
        Done { count: 1 }.into(),
        Ping {}.into(),
        Retire { connections: vec![1, 2] }.into(),
        Statuses { statuses: statuses() }.into(),
        Transfer { write: true, remote: vec![RANGE].into(), start: 5, end: 5 }.into(),
        Lookup::new(keys(), Intent::Lease, true).into(),
        claim().into(),
        Placements { nodes: vec![node()], placements, holders: vec![0], has_choice: true, on_disk: vec![] }
            .into(),
        Commit { versions: vec![VERSION], landed: vec![3] }.into(),
        Remove { keys: keys(), force: true }.into(),
        RemoveAll { prefix: vec![0], force: true }.into(),
        access().into(),
        join().into(),
        Joined { ttl_ms: 10_000, ..joined() }.into(),
        inventory().into(),
        poll().into(),
        orders().into(),
        Leave { node: NODE }.into(),
        Progress {}.into(),
        Moved { statuses: statuses(), closed: vec![4], declined: true }.into(),
        ExchangePorts { from: FROM }.into(),
        Ports { from: FROM, count: 2, ends: vec![end()] }.into(),
        ConnectQp {
            from: FROM,
            rail: 4,
            dialler: end(),
            listener: end(),
            queue: queue(),
            closed: vec![3],
            index: 1,
        }
        .into(),
        QpConnected { queue: Some(queue()) }.into(),
        Disconnect { from: FROM, rails: vec![4] }.into(),
        Resolve { ranges: vec![RANGE] }.into(),
        Grants { generation: 6, windows: vec![window()] }.into(),
        Notify { id: 1, name: "name".into(), text: "text".into() }.into(),
        FirstRegion {}.into(),
        RemoveMatching { prefix: vec![0], pattern: "^a.*".into(), force: true }.into(),
        ListNodes {}.into(),
        Nodes { nodes: vec![node()] }.into(),
        Pull { remote: vec![RANGE].into(), start: 0, end: 4096, sources: vec![RANGE] }.into(),
        Hold { remote: vec![RANGE].into(), start: 1, end: 2, packed: false }.into(),
        Share {}.into(),
        Extents { statuses: statuses(), extents: vec![RANGE], committed: 0 }.into(),
        Release {}.into(),
        Declined { reason: "why".into(), lasting: true }.into(),
        Served { statuses: statuses() }.into(),
        // Tokens, errands and the epochs of removals.
        Hello { nonce: vec![1; 32], proof: vec![2; 32], ..hello() }.into(),
        Challenge { nonce: vec![3; 32] }.into(),
        Prove { proof: vec![4; 32] }.into(),
        Failure { kind: ErrorKind::Denied, message: "no token".into() }.into(),
        Access { replicas: 2, ..access() }.into(),
        Join { current_epoch: 6, removal_epoch: 5, ..join() }.into(),
        Inventory { replicas: vec![2], ..inventory() }.into(),
        Poll { replication: 11, ..poll() }.into(),
        Orders { removal_epoch: 4, is_current: true, replication: Some(replication()), ..orders() }.into(),
        Copied { node: NODE, epoch: 7, replication: 5, versions: vec![VERSION] }.into(),
        Drain { node: NODE }.into(),
        Draining { is_done: true, stranded: 12 }.into(),
        Join { version: "0.1.0".into(), ..join() }.into(),
        Poll { sent_bytes: 13, received_bytes: 14, ..poll() }.into(),
        Inspect {}.into(),
        Report { json: "{}".into() }.into(),
        CallBack { node: NODE }.into(),
        // Trials.
        ListRails { with_gpus: true }.into(),
        Rails { id: NODE, ports: vec!["mlx5_0".into()] }.into(),
        Trial { peers: vec![node()], port: "mlx5_0".into(), duration_ms: 300, patience_ms: 3000 }.into(),
        Tried { outcomes: vec![outcome()] }.into(),
        Sample { to: NODE, start: 7, bytes: 4096, lane: 3, compare: true, offer: access().offer }.into(),
        Join { disk: NodeId(15), inherited_disk: NodeId(16), ..join() }.into(),
        joined().into(),
        Inventory { on_disk: true, ..inventory() }.into(),
        Poll { disk: NodeId(15), ..poll() }.into(),
        Orders { drops: vec![VERSION; 3], moves: vec![Move::Drop, Move::Spill, Move::Promote], ..orders() }
            .into(),
        Lost { node: NODE, epoch: 7, keys: ["key"].iter().collect(), versions: vec![VERSION] }.into(),
        Hold { remote: vec![RANGE].into(), start: 1, end: 2, packed: true }.into(),
        // The one with a spliced payload.
        Done { count: 7 }.into(),
        Extents { statuses: statuses(), extents: vec![RANGE], committed: 0 }.into(),
        Claim { writer: 1, machine: 2, network: 3, unreadable: vec![VERSION], ..claim() }.into(),
        Placements {
            nodes: vec![NodeInfo { name: "rank 0".into(), ..node() }],
            placements: vec![Placement { status: Status::Exists, value: VALUE, holders: 1 }],
            holders: vec![0],
            has_choice: false,
            on_disk: vec![],
        }
        .into(),
        Abort { writer: 1, versions: vec![VERSION] }.into(),
        Configure {}.into(),
        Configuration { disk: "/nvme".into(), disk_bytes: 1 << 40 }.into(),
        Join {
            node: NodeInfo { name: "rank 0".into(), ..node() },
            machine: 2,
            network: 3,
            is_continuous: true,
            largest_spill: 4,
            has_lapsed: true,
            ..join()
        }
        .into(),
        Joined { needs_continuity: true, uptime_ms: 5, requires_spill: true, ..joined() }.into(),
        // Paged descriptors.
        Transfer { write: false, remote: paged(Order::ByLane), start: 5, end: 9000 }.into(),
        Pull { remote: paged(Order::ByBlock), start: 1, end: 4097, sources: vec![RANGE] }.into(),
        Hold { remote: paged(Order::ByLane), start: 1, end: 2, packed: true }.into(),
        ClaimHandoff {
            receiver: Incarnation(1),
            claim: 2,
            name: "name".into(),
            kind: "kind".into(),
            step: HandoffStep::Read,
            prompt: "prompt".into(),
            reader: 3,
            readers: 4,
        }
        .into(),
        HandoffStatus { is_queued: true, timeout_ms: 1, description: "cache".into() }.into(),
        PollHandoffs { receiver: Incarnation(1), acknowledged: 2 }.into(),
        HandoffEvents {
            events: vec![HandoffEvent {
                sequence: 1,
                claim: 2,
                blocks: vec![3],
                layers: vec![4],
                places: vec![5],
                failure: "cause".into(),
            }],
        }
        .into(),
        // GPUs within a host.
        Extents { statuses: statuses(), extents: vec![RANGE], committed: 9 }.into(),
        WatchProcess {}.into(),
        GpuAccess { is_running: true }.into(),
        IpcTransfer { write: true, start: 1, end: 2, process: Incarnation(3), remote: paged(Order::ByLane) }
            .into(),
        IpcOffer {
            start: 1,
            end: 2,
            exporter: Incarnation(3),
            allocations: vec![RANGE],
            ids: vec![4],
            source: paged(Order::ByBlock),
        }
        .into(),
        IpcImport { allocation: 1, needs_revocation: true }.into(),
        IpcHandle { handle: vec![1, 2] }.into(),
        GatheredTransfer {
            write: true,
            start: 1,
            end: 3,
            offer: RemoteDescriptor {
                from: Incarnation(4),
                rails: vec![5],
                windows: Vec::new(),
                ranges: vec![Range { address: 6, length: 2 }],
            },
            remote: paged(Order::ByLane),
        }
        .into(),
        // Tenants.
        SetQuota { tenant: "team".into(), bytes: 1 << 40 }.into(),
        // Tenants' tokens, pool files, and the counting of prompts.
        Hello { tenant: "team".into(), ..hello() }.into(),
        Join { pool: NodeId(17), inherited_pool: NodeId(18), pool_epoch: 6, ..join() }.into(),
        Joined { takes_pool: true, ..joined() }.into(),
        Lookup { is_reported: true, ..Lookup::new(keys(), Intent::Lease, false) }.into(),
        ListKeys { prefix: vec![0], pattern: "a".into(), cursor: 4 }.into(),
        KeyList { keys: keys(), sizes: vec![9; keys().len()], next: 5 }.into(),
        Prompt {
            prefix: vec![0],
            model: "m".into(),
            in_engine: 1,
            served: 2,
            too_slow: 3,
            missed: 4,
            keys: keys(),
            block_tokens: 16,
        }
        .into(),
    ]
}
