//! The directory, driven by messages and a clock that the tests move. Nothing here sleeps.

mod disks;
mod early_answers;
mod eviction;
mod groups;
mod harness;
mod model;
mod puts;
mod recovery;
mod slices;
