//! `gather` and `scatter` on host memory.
#![allow(unsafe_code)]

use kvferry_memory::{gather, gpu_at, scatter};
use kvferry_shard::{Sink, Source, block_on};
use kvferry_wire::ErrorKind;

#[test]
fn pieces_of_any_size_and_number_go_there_and_back() {
    let bytes: Vec<u8> = (0..5_000_000u32).map(|n| (n % 251) as u8).collect();
    for piece_bytes in [700, 3_000_000] {
        let sources: Vec<_> = bytes.chunks(piece_bytes).rev().chain([&[][..]]).map(Source::from).collect();
        let (mut flat, mut back) = (vec![0; bytes.len()], vec![0; bytes.len()]);
        block_on(gather(&sources, Sink::from(&mut flat[..]))).unwrap().unwrap();
        assert!(flat.iter().eq(bytes.chunks(piece_bytes).rev().flatten()));
        let sinks: Vec<_> = back.chunks_mut(piece_bytes).rev().map(Sink::from).collect();
        block_on(scatter(Source::from(&flat[..]), &sinks)).unwrap().unwrap();
        assert!(back == bytes);
    }
}

#[test]
fn an_unmapped_piece_or_a_short_buffer_is_an_error() {
    let (good, mut flat) = ([1; 8], [0; 16]);
    // SAFETY: nothing is ever mapped in the first page.
    let (source, sink) = unsafe { (Source::from_raw(8, 8), Sink::from_raw(8, 8)) };
    let outcomes = [
        block_on(gather(&[Source::from(&good[..]), source], Sink::from(&mut flat[..]))),
        block_on(scatter(Source::from(&good[..]), &[sink])),
        block_on(gather(&[Source::from(&good[..])], Sink::from(&mut flat[..7]))),
    ];
    for outcome in outcomes {
        assert_eq!(outcome.unwrap().unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    assert_eq!(gpu_at(good.as_ptr().addr() as u64), None);
}
