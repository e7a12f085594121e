//! The model of a stream is the list of frames that went into it.

use kvferry_wire::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn version() -> impl Strategy<Value = Version> {
    any::<(u64, u64)>().prop_map(|(epoch, sequence)| Version { epoch, sequence })
}

fn keyed_values() -> impl Strategy<Value = (Keys, Vec<Value>)> {
    let value = (version(), 1..200u64).prop_map(|(version, size)| Value { version, size });
    vec((vec(any::<u8>(), 0..80), value), 0..12).prop_map(|pairs| {
        (pairs.iter().map(|pair| &pair.0).collect(), pairs.iter().map(|pair| pair.1).collect())
    })
}

/// A valid message and the length of its payload.
fn frame() -> impl Strategy<Value = (Message, u64)> {
    let range = (0..1u64 << 48, 0..50u64).prop_map(|(address, length)| Range { address, length });
    prop_oneof![
        (any::<u64>(), 0..500u64).prop_map(|(count, payload)| (Done { count }.into(), payload)),
        (0..40usize, 0..500u64)
            .prop_map(|(count, payload)| { (Served { statuses: vec![Status::Ok; count] }.into(), payload) }),
        vec(range.clone(), 0..60).prop_map(|ranges| {
            let end = ranges.iter().map(|range| range.length).sum();
            (Pull { sources: ranges.clone(), remote: ranges.into(), start: 0, end }.into(), 0)
        }),
        ".*".prop_map(|message| (Failure { kind: ErrorKind::NoSpace, message }.into(), 0)),
        (vec(range, 0..60), any::<bool>()).prop_map(|(ranges, write)| {
            let end: u64 = ranges.iter().map(|range| range.length).sum();
            (
                Transfer { write, remote: ranges.into(), start: end / 3, end }.into(),
                if write { end - end / 3 } else { 0 },
            )
        }),
        (keyed_values(), vec(".{0,20}", 0..3)).prop_map(|((keys, values), prefer)| {
            let (sizes, avoid) = (values.iter().map(|value| value.size).collect(), vec![NodeId(7)]);
            (
                Claim {
                    groups: keys.clone(),
                    keys,
                    sizes,
                    replace: true,
                    replicas: 2,
                    pin: Pin::Soft,
                    prefer,
                    avoid,
                    timeout_ms: 9,
                    writer: 1,
                    soft_pin_ms: 4,
                    machine: 2,
                    network: 3,
                    unreadable: vec![Version::default()],
                }
                .into(),
                0,
            )
        }),
        keyed_values().prop_map(|(keys, values)| {
            let part = |(index, value): (usize, &Value)| Part {
                value: index as u32,
                offset: 1,
                length: value.size - 1,
            };
            let parts: Vec<_> = values.iter().enumerate().map(part).collect();
            let payload = parts.iter().map(|part| part.length).sum();
            (
                Access {
                    node: NodeId(1),
                    write: true,
                    pin: Pin::Hard,
                    keys,
                    values,
                    parts,
                    offer: None,
                    mapped: false,
                    replicas: 1,
                }
                .into(),
                payload,
            )
        }),
        keyed_values().prop_map(|(_, values)| {
            let nodes = vec![NodeInfo {
                id: NodeId(3),
                address: "host:1".into(),
                beside_master: true,
                name: "name".into(),
            }];
            let placements =
                values.iter().map(|&value| Placement { status: Status::Ok, value, holders: 1 }).collect();
            (
                Placements {
                    nodes,
                    placements,
                    holders: vec![0; values.len()],
                    has_choice: true,
                    on_disk: vec![],
                }
                .into(),
                0,
            )
        }),
        (any::<u128>(), 0..32u8, "[a-z_0-9]{0,20}").prop_map(|(gid, port, name)| {
            let (kind, gid, mtu, megabits) = (GidKind::RoceV2, gid.into(), 4096, 400_000);
            let (gid_index, prefix_bits, lid, reads, ruled_out) = (3, 120, 7, 16, true);
            let end = RailEnd {
                port,
                name,
                kind,
                gid,
                gid_index,
                prefix_bits,
                lid,
                mtu,
                reads,
                megabits,
                ruled_out,
                numa_node: 1,
                queue_pairs: 2,
            };
            (Ports { from: Incarnation(5), count: 32, ends: vec![end] }.into(), 0)
        }),
        vec(any::<u32>(), 0..8).prop_map(|keys| {
            let distances = vec![1; keys.len()];
            let window = RemoteMr { address: 4096, length: 1 << 40, writable: true, gpu: 2, keys, distances };
            (Grants { generation: 9, windows: vec![window] }.into(), 0)
        }),
        vec(version(), 0..40).prop_map(|drops| (
            Orders {
                moves: vec![Move::Drop; drops.len()],
                drops,
                position: 1,
                floor: 2,
                expelled: vec![],
                fencing: 3,
                removal_epoch: 4,
                is_current: true,
                replication: None
            }
            .into(),
            0
        )),
    ]
}

/// Reads one frame as a connection would, in reads no longer than `cuts` says.
fn read_frame(
    decoder: &mut FrameDecoder,
    stream: &mut &[u8],
    cuts: &mut impl Iterator<Item = usize>,
) -> Result<Option<Frame>, FrameError> {
    while !stream.is_empty() {
        let spare = decoder.spare();
        let length = spare.len().min(stream.len()).min(cuts.next().unwrap());
        spare[..length].copy_from_slice(stream.split_off(..length).unwrap());
        if let Some(frame) = decoder.advance(length)? {
            return Ok(Some(frame));
        }
    }
    Ok(None)
}

fn decode(mut bytes: &[u8]) -> Result<Option<Frame>, FrameError> {
    read_frame(&mut FrameDecoder::new(limits::HEADER_BYTES), &mut bytes, &mut std::iter::repeat(usize::MAX))
}

fn refusal(message: impl Into<Message>, payload_bytes: u64) -> String {
    decode(&encode(&message.into(), payload_bytes)).unwrap().unwrap().message.unwrap_err().to_string()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn frames_come_out_as_they_went_in_however_the_stream_is_cut(
        frames in vec(frame(), 1..6),
        cuts in vec(1..700usize, 1..8),
    ) {
        let mut bytes = Vec::new();
        for (index, (message, payload_bytes)) in frames.iter().enumerate() {
            bytes.extend([encode, encode_spliced][index % 2](message, *payload_bytes));
            bytes.extend(vec![index as u8 + 1; *payload_bytes as usize]);
        }
        let (mut decoder, mut stream, mut cuts) = (FrameDecoder::new(1 << 20), &bytes[..], cuts.into_iter().cycle());
        for (index, (message, payload_bytes)) in frames.into_iter().enumerate() {
            let frame = read_frame(&mut decoder, &mut stream, &mut cuts).unwrap();
            let is_spliced = index % 2 == 1;
            prop_assert_eq!(frame, Some(Frame { message: Ok(message), payload_bytes, is_spliced }));
            let payload = stream.split_off(..payload_bytes as usize).unwrap();
            prop_assert!(payload.iter().all(|byte| *byte == index as u8 + 1));
        }
        prop_assert!(stream.is_empty() && !decoder.is_mid_frame());
    }

    #[test]
    fn a_truncated_frame_is_never_delivered((message, payload) in frame(), cut in any::<prop::sample::Index>()) {
        let bytes = encode(&message, payload);
        prop_assert_eq!(decode(&bytes[..cut.index(bytes.len())]), Ok(None));
    }

    #[test]
    fn a_damaged_frame_is_refused_or_is_a_valid_message(
        (message, payload) in frame(),
        damage in vec(any::<(prop::sample::Index, u8)>(), 1..6),
    ) {
        let mut bytes = encode(&message, payload).to_vec();
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        if let Ok(Some(Frame { message: Ok(message), payload_bytes, .. })) = decode(&bytes) {
            let again = decode(&encode(&message, payload_bytes));
            prop_assert_eq!(again, Ok(Some(Frame { message: Ok(message), payload_bytes, is_spliced: false })));
        }
    }
}

#[test]
fn the_largest_batch_fits_in_a_header() {
    let (count, pieces) = (limits::BATCH_KEYS as usize, limits::BATCH_PIECES as usize);
    let keys =
        std::iter::repeat_n([b'k'; (limits::BATCH_KEY_BYTES / limits::BATCH_KEYS) as usize], count).collect();
    let values = vec![Value { version: Version::default(), size: 1 }; count];
    let parts = vec![Part { value: 0, offset: 0, length: 1 }; pieces];
    let message = Access {
        node: NodeId(1),
        write: false,
        pin: Pin::None,
        keys,
        values,
        parts,
        offer: None,
        mapped: false,
        replicas: 1,
    }
    .into();
    assert!(decode(&encode(&message, 0)).unwrap().unwrap().message == Ok(message));
}

#[test]
fn an_oversized_frame_is_refused_from_its_prefix_alone() {
    let prefix =
        |header: u32, payload: u64| [&b"KVF1"[..], &header.to_le_bytes(), &payload.to_le_bytes()].concat();
    assert!(matches!(decode(&prefix(u32::MAX, 0)), Err(FrameError::Size { part: "header", .. })));
    assert!(matches!(decode(&prefix(0, 0)), Err(FrameError::Size { part: "header", .. })));
    assert!(matches!(decode(&prefix(400, u64::MAX)), Err(FrameError::Size { part: "payload", .. })));
}

#[test]
fn other_protocols_are_named() {
    assert_eq!(decode(b"GET / HTTP/1.1\r\n"), Err(FrameError::Http));
    assert_eq!(decode(&[0x16, 3, 1, 2, 0]), Err(FrameError::Tls));
    assert!(decode(b"SSH-2.0\r\n").unwrap_err().to_string().contains(r"SSH-2.0\r\n"));
}

#[test]
fn inconsistent_headers_are_refused_with_the_cause() {
    let transfer = |address, length, end| Transfer {
        write: true,
        remote: vec![Range { address, length }].into(),
        start: 0,
        end,
    };
    assert!(refusal(transfer(u64::MAX, 2, 2), 2).contains("wrap"));
    assert!(refusal(transfer(8, 2, 3), 3).contains("outside its batch"));
    assert!(refusal(transfer(8, 2, 2), 3).contains("3 bytes instead of 2"));
    assert!(refusal(Commit { versions: vec![], landed: vec![1] }, 0).contains("equally long"));
    let keys = [vec![0; 5000]].into_iter().collect();
    assert!(refusal(Remove { keys, force: false }, 0).contains("bytes in a key"));
    let (keys, values) = (["k"].into_iter().collect(), vec![Value { version: Version::default(), size: 4 }]);
    let parts = vec![Part { value: 0, offset: 3, length: 2 }];
    let access = Access {
        node: NodeId(1),
        write: false,
        pin: Pin::None,
        keys,
        values,
        parts,
        offer: None,
        mapped: false,
        replicas: 1,
    };
    assert!(refusal(access, 0).contains("outside its value"));
}
