//! The headers of HTTP Digest.
#![no_main]

use kvferry_admin::digest::{Guard, answer};

libfuzzer_sys::fuzz_target!(|header: &str| {
    let guard = Guard::new("token");
    assert!(guard.challenge_for("GET", "/", header).is_some());
    assert!(guard.challenge_for("GET", "/", &answer("token", "GET", "/", header)).is_some());
});
