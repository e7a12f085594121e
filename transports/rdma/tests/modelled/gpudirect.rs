//! How GPU memory is registered, and what is logged when GPUDirect fails.

use std::process::Command;

use super::gpu_hosts::{Cluster, round_trip};
use super::*;

/// Runs the calling test again in a process with these variables, where it does `work`. Returns that process's log, or
/// `None` within it.
fn alone(variables: &[(&str, &str)], work: impl FnOnce()) -> Option<String> {
    if std::env::var_os("MODELLED_ALONE").is_some() {
        kvferry_shard::log::init(tracing::Level::WARN);
        work();
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env("MODELLED_ALONE", "1").env("KVFERRY_LOG", "warn").envs(variables.iter().copied());
    let output = command.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    Some(log)
}

/// Returns how many of the registrations of a GPU's memory were by DMA-BUF.
fn dma_bufs_by_the_variables() -> u32 {
    gpus::EXPORTS.store(true, SeqCst);
    let cluster = Cluster::new(true);
    let engine =
        Engine::start(&cluster.rdma(1, 1, Settings::from_env().unwrap()).add_to(tcp()), loopback()).unwrap();
    let memory = Memory::on_gpu(0);
    engine.register(memory.region()).unwrap();
    assert_eq!(cluster.switch.registered(1, Some(memory.ranges()[0])).len(), 1);
    cluster.switch.0.lock().dma_bufs
}

#[test]
fn dma_buf_comes_first() {
    alone(&[("WITH_NVIDIA_PEERMEM", "0")], || assert_eq!(dma_bufs_by_the_variables(), 1));
}

#[test]
fn with_nvidia_peermem_the_address_comes_first() {
    alone(&[("WITH_NVIDIA_PEERMEM", "1")], || assert_eq!(dma_bufs_by_the_variables(), 0));
}

#[test]
fn a_refusal_by_the_nearest_port_alone_is_logged_with_both_causes() {
    let work = || {
        let cluster = Cluster::new(true);
        cluster.switch.0.lock().register_refusals.insert((1, 0), 1);
        cluster.engines(Memory::on_gpu(0), Memory::on_gpu(2));
    };
    let Some(log) = alone(&[], work) else { return };
    for part in ["model0 cannot register", "it is registered by its address", "out of memory"] {
        assert!(log.contains(part), "no {part:?} in {log:?}");
    }
}

#[test]
fn gpudirect_that_fails_is_logged_with_its_usual_causes() {
    let work = || {
        let cluster = Cluster::new(true);
        let engines = cluster.engines(Memory::on_gpu(2), Memory::on_gpu(2));
        cluster
            .switch
            .0
            .lock()
            .unreachable
            .extend((0..8).map(|cable| ((1, cable), engines.local.ranges()[0])));
        eventually(|| {
            round_trip(&engines, 1);
            cluster.switch.0.lock().memory_faults > 0
        });
    };
    let Some(log) = alone(&[], work) else { return };
    for part in ["ACS", "IOMMU", "status 4, vendor error"] {
        assert!(log.contains(part), "no {part:?} in {log:?}");
    }
}
