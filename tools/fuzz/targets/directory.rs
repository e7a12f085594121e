//! Frames into a master. No series of valid requests may break it, or get a request two replies.
#![no_main]

use std::collections::BTreeSet;
use std::io::Read;

use kvferry_master::{Directory, Past, Policy, Ticket};
use kvferry_wire::{FrameDecoder, limits};

/// That of the golden frames, which are the seeds.
const EPOCH: u64 = 7;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut directory = Directory::new(EPOCH, Policy::default(), &Past::None);
    let (mut decoder, mut stream, mut waiting) =
        (FrameDecoder::new(limits::HEADER_BYTES), data, BTreeSet::new());
    let mut time = 0;
    while let Ok(received @ 1..) = stream.read(decoder.spare())
        && let Ok(frame) = decoder.advance(received)
    {
        let Some(Ok(request)) = frame.map(|frame| frame.message) else { continue };
        waiting.insert(stream.len());
        directory.handle(time, Ticket(stream.len()), request);
        // The last byte of a frame is padding, and here says how many beats pass.
        for _ in 0..=data[data.len() - stream.len() - 1] % 32 {
            time += 500;
            directory.advance(time);
        }
        while let Some((Ticket(ticket), _)) = directory.poll_reply() {
            assert!(waiting.remove(&ticket));
        }
    }
});
