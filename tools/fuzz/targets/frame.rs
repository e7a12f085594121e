//! A stream of frames in arbitrary pieces. What is accepted must survive being sent on.
#![no_main]

use std::io::Read;

use kvferry_wire::{Frame, FrameDecoder, encode, encode_spliced, limits};

fn next_frame(decoder: &mut FrameDecoder, stream: &mut &[u8], piece_bytes: usize) -> Option<Frame> {
    loop {
        let spare = decoder.spare();
        let wanted = spare.len().min(piece_bytes);
        let received = stream.read(&mut spare[..wanted]).ok().filter(|received| *received > 0)?;
        if let Some(frame) = decoder.advance(received).ok()? {
            return Some(frame);
        }
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (mut decoder, mut stream) = (FrameDecoder::new(limits::HEADER_BYTES), data);
    let piece_bytes = 1 + data.last().map_or(0, |byte| 4 * usize::from(*byte));
    while let Some(frame) = next_frame(&mut decoder, &mut stream, piece_bytes) {
        if let Ok(message) = &frame.message {
            let encode = if frame.is_spliced { encode_spliced } else { encode };
            let again = encode(message, frame.payload_bytes);
            assert_eq!(next_frame(&mut decoder, &mut &again[..], usize::MAX), Some(frame));
        }
    }
});
