//! Timing calls on several threads.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;
use rustix::time::{ClockId, clock_gettime};

use crate::control::{Control, Request};

pub(crate) struct Measurement {
    /// How many calls each thread made. The first was not timed.
    pub(crate) calls: Vec<u64>,
    pub(crate) latencies_ns: Histogram<u64>,
    pub(crate) seconds: f64,
    /// Of both ends.
    pub(crate) cpu_seconds: f64,
}

pub(crate) fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// Gives each caller a thread, and calls it with 0, 1, 2 and so on for `duration`.
pub(crate) fn measure<C>(control: &mut Control, duration: Duration, callers: Vec<C>) -> Result<Measurement>
where
    C: FnMut(u64) -> Result<()> + Send,
{
    let mut both_ends = || anyhow::Ok(cpu_seconds() + control.ask::<f64>(&Request::CpuSeconds)?);
    let (warm, go) = (Barrier::new(callers.len() + 1), Barrier::new(callers.len() + 1));
    let time_calls = |mut call: C| -> Result<Histogram<u64>> {
        let first = call(0);
        warm.wait();
        go.wait();
        first?;
        let (mut latencies, started) = (Histogram::new(3)?, Instant::now());
        while latencies.is_empty() || started.elapsed() < duration {
            let before = Instant::now();
            call(latencies.len() + 1)?;
            latencies.record(before.elapsed().as_nanos() as u64)?;
        }
        Ok(latencies)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = callers.into_iter().map(|call| scope.spawn(|| time_calls(call))).collect();
        warm.wait();
        let (cpu_before, started) = (both_ends(), Instant::now());
        go.wait();
        let (mut calls, mut latencies_ns) = (Vec::new(), Histogram::new(3)?);
        for thread in threads {
            let latencies = thread.join().expect("a caller panicked")?;
            calls.push(latencies.len() + 1);
            latencies_ns.add(latencies)?;
        }
        let seconds = started.elapsed().as_secs_f64();
        Ok(Measurement { calls, latencies_ns, seconds, cpu_seconds: both_ends()? - cpu_before? })
    })
}
