//! What a trial found.

use flatbuffers::{FlatBufferBuilder, WIPOffset};

use crate::field::{Field, tables};
use crate::wire_generated as fb;
use crate::{Error, Result};

tables! {
    /// Of the way to one peer.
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
    }
}
