//! Logging to standard error.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Starts logging at the level in `KVFERRY_LOG`, or else at `default`, as `KVFERRY_LOG_FORMAT` says. Later calls do
/// nothing.
pub fn init(default: tracing::Level) {
    let setting = crate::variable("KVFERRY_LOG").filter(|text| !text.trim().is_empty());
    let parsed = setting.as_ref().map(|text| text.trim().parse::<LevelFilter>());
    let level = parsed.clone().and_then(Result::ok).unwrap_or(default.into());
    // Which rails were chosen is the first thing that anyone asks when RDMA is slow.
    let rails = if setting.is_none() { level.max(LevelFilter::INFO) } else { level };
    let filter = Targets::new().with_default(level).with_target("kvferry_rdma", rails);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    let format = crate::variable("KVFERRY_LOG_FORMAT").unwrap_or_default().trim().to_lowercase();
    let lines = if format == "json" { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    if tracing_subscriber::registry().with(lines).with(filter).try_init().is_err() {
        return;
    }
    if matches!(parsed, Some(Err(_))) {
        let setting = setting.unwrap_or_default();
        tracing::warn!("KVFERRY_LOG={setting:?} is ignored; use off, error, warn, info or debug");
    }
    if !["", "text", "json"].contains(&format.as_str()) {
        tracing::warn!("KVFERRY_LOG_FORMAT={format:?} is ignored; use text or json");
    }
}

/// Keeps a fault that repeats from flooding the log.
pub struct Throttle(Mutex<Option<Window>>);

struct Window {
    since: Instant,
    seen: u64,
}

impl Throttle {
    const WINDOW: Duration = Duration::from_secs(10);
    const LINES: u64 = 5;

    #[allow(clippy::new_without_default)] // Statics need it to be const.
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Whether to write the line. If so, gives how many were left out before it.
    pub fn admit(&self) -> Option<u64> {
        let mut window = self.0.lock();
        let now = crate::now();
        let ended = window.take_if(|window| now - window.since >= Self::WINDOW);
        let window = window.get_or_insert(Window { since: now, seen: 0 });
        window.seen += 1;
        (window.seen <= Self::LINES).then(|| ended.map_or(0, |ended| ended.seen.saturating_sub(Self::LINES)))
    }
}

/// `tracing::warn!`, at most a few times in ten seconds for each place that it is written.
#[macro_export]
macro_rules! warn_throttled {
    ($($message:tt)+) => {{
        static THROTTLE: $crate::log::Throttle = $crate::log::Throttle::new();
        match THROTTLE.admit() {
            Some(0) => tracing::warn!($($message)+),
            Some(left_out) => tracing::warn!(left_out, $($message)+),
            None => {}
        }
    }};
}
