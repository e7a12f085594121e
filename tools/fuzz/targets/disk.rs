//! A disk's stamp and indexes.
#![no_main]

use kvferry_node::disk_format::{Entry, Stamp};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(Some(stamp)) = Stamp::parse(data) {
        assert_eq!(stamp.to_text().as_bytes(), data);
    }
    for (position, entry) in Entry::all_in(data, 0) {
        let mut again = Vec::new();
        entry.append_to(&mut again, 0, position);
        assert_eq!(again[..8], data[position as usize..][..8]);
    }
});
