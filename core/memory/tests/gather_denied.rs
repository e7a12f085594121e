//! `gather` and `scatter` under a seccomp profile that denies their system calls.

use kvferry_memory::{gather, scatter};
use kvferry_shard::{Sink, Source, block_on};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

#[test]
fn they_copy_by_themselves() {
    let denied = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev].map(|call| (call, Vec::new()));
    let (refuse, machine) =
        (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(denied.into(), SeccompAction::Allow, refuse, machine).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();

    let (mut flat, mut first, mut second) = ([0; 5], [0; 1], [0; 4]);
    let sources = [Source::from(&b"abc"[..]), Source::from(&b"de"[..])];
    block_on(gather(&sources, Sink::from(&mut flat[..]))).unwrap().unwrap();
    let sinks = [Sink::from(&mut first[..]), Sink::from(&mut second[..])];
    block_on(scatter(Source::from(&flat[..]), &sinks)).unwrap().unwrap();
    assert_eq!((&first, &second), (b"a", b"bcde"));
}
