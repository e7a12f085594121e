//! How long calls and requests take, and why they fail.

use std::time::Instant;

use kvferry_shard::now;
use kvferry_wire::{Error, Result, Role};
use prometheus::{Histogram, IntCounterVec};

use crate::{Meters, Metric};

const CALL_SECONDS: Metric = Metric("kvferry_call_seconds", "How long this process's calls took.", &["call"]);
const FAILURES: Metric = Metric(
    "kvferry_call_failures_total",
    "Keys of store calls that failed, and engine calls that did.",
    &["call", "cause"],
);
const REQUEST_SECONDS: Metric =
    Metric("kvferry_request_seconds", "How long clients' requests took to serve.", &["role"]);
const REFUSALS: Metric = Metric(
    "kvferry_request_failures_total",
    "Requests and connections that this process refused or lost half-way.",
    &["role", "cause"],
);

/// For one kind of call.
pub struct CallMeter {
    call: &'static str,
    seconds: Histogram,
    failures: IntCounterVec,
}

impl CallMeter {
    pub fn new(meters: &Meters, call: &'static str) -> Self {
        Self { call, seconds: meters.seconds(CALL_SECONDS, &[call]), failures: meters.counters(FAILURES) }
    }

    /// If the call has failed as a whole, each of its `keys` has.
    pub fn note<T>(&self, started: Instant, keys: usize, outcome: &Result<T>) {
        self.seconds.observe((now() - started).as_secs_f64());
        if let Err(error) = outcome {
            self.note_failures(error, keys);
        }
    }

    pub fn note_failures(&self, error: &Error, keys: usize) {
        self.failures.with_label_values(&[self.call, error.kind().label()]).inc_by(keys as u64);
    }
}

pub struct ServerMeter {
    role: String,
    seconds: Histogram,
    failures: IntCounterVec,
}

impl ServerMeter {
    pub fn new(meters: &Meters, role: Role) -> Self {
        let role = role.to_string();
        Self { seconds: meters.seconds(REQUEST_SECONDS, &[&role]), failures: meters.counters(REFUSALS), role }
    }

    pub fn note_served(&self, started: Instant) {
        self.seconds.observe((now() - started).as_secs_f64());
    }

    /// Gives how many have had this cause.
    pub fn note_failure(&self, error: &Error) -> u64 {
        let failures = self.failures.with_label_values(&[&self.role, error.kind().label()]);
        failures.inc();
        failures.get()
    }
}
