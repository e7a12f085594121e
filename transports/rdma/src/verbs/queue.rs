//! Queue pairs, their completion queues, and the channel for their events.

use std::mem::{self, MaybeUninit};
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, ptr};

use ibv_qp_attr_mask as mask;
use kvferry_shard::CloseOnFork;

use super::context::DeviceContext;
use super::sys::*;
use super::{Handle, WrChain, check};
use crate::nic::{Channel, Completion, Fault, Path, QUEUE_DEPTH, Queue, Request, Side, failed};

/// Words that may arrive before this end has looked.
const RECEIVE_DEPTH: usize = 64;
/// The `wr_id` of a receive. Every send has zero.
const RECEIVED: u64 = 1;
const POLL_BATCH: usize = 32;
/// The time that a device waits for an acknowledgement is this, times a power of two.
const ACK_TIMEOUT_UNIT: Duration = Duration::from_nanos(4096);
/// Some devices take 7 to mean for ever.
const RETRIES: u8 = 6;
const RNR_RETRY_FOR_EVER: u8 = 7;
/// 0.64 ms.
const RNR_TIMER: u8 = 12;
const HOP_LIMIT: u8 = 255;

pub(super) struct EventChannel {
    device: Arc<DeviceContext>,
    channel: Handle<ibv_comp_channel>,
    descriptor: Option<CloseOnFork<RawFd>>,
}

impl EventChannel {
    pub(super) fn new(device: Arc<DeviceContext>) -> io::Result<Self> {
        // SAFETY: the context is open, and the result is checked before its use.
        unsafe {
            let channel = Handle::new((device.library.ibv_create_comp_channel)(device.context.raw()))?;
            Ok(Self { descriptor: Some(CloseOnFork::new((*channel.raw()).fd)), device, channel })
        }
    }
}

impl Channel for EventChannel {
    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open until the drop.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw()).fd) }
    }

    fn next_event(&self) -> io::Result<u64> {
        let (library, mut queue, mut token) = (self.device.library, ptr::null_mut(), ptr::null_mut());
        // SAFETY: destroying a completion queue waits until its events have been acknowledged.
        unsafe {
            check((library.ibv_get_cq_event)(self.channel.raw(), &mut queue, &mut token))?;
            (library.ibv_ack_cq_events)(queue, 1);
        }
        Ok(token.addr() as u64)
    }

    fn queue(self: Arc<Self>, port: u8, partition: u16, token: u64) -> io::Result<Box<dyn Queue>> {
        Ok(Box::new(Pair::new(self, port, partition, token)?))
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        self.descriptor.take();
        if self.device.process.is_current() {
            // SAFETY: each of its queues held on to it. The library keeps the descriptor if a removed device has
            // refused to destroy one of them, and nothing uses it after this.
            unsafe {
                if (self.device.library.ibv_destroy_comp_channel)(self.channel.raw()) != 0 {
                    libc::close((*self.channel.raw()).fd);
                }
            }
        }
    }
}

struct Pair {
    channel: Arc<EventChannel>,
    completions: Handle<ibv_cq>,
    /// `None` only if it could not be made, or had to be destroyed in order to stop it.
    pair: Option<Handle<ibv_qp>>,
    port: u8,
    chain: WrChain,
}

impl Pair {
    fn new(channel: Arc<EventChannel>, port: u8, partition: u16, token: u64) -> io::Result<Self> {
        let (library, context, domain) =
            (channel.device.library, channel.device.context.raw(), channel.device.domain.raw());
        // A failure completes every request, signalled or not.
        let (entries, token) =
            ((QUEUE_DEPTH + RECEIVE_DEPTH) as i32, ptr::without_provenance_mut(token as usize));
        // SAFETY: each handle is checked before its use, and all zeros is a valid set of attributes.
        unsafe {
            let (events, vector) = (channel.channel.raw(), channel.device.next_vector());
            let completions = Handle::new((library.ibv_create_cq)(context, entries, token, events, vector))?;
            let mut wanted: ibv_qp_init_attr = mem::zeroed();
            (wanted.send_cq, wanted.recv_cq) = (completions.raw(), completions.raw());
            (wanted.cap.max_send_wr, wanted.cap.max_recv_wr) = (QUEUE_DEPTH as u32, RECEIVE_DEPTH as u32);
            (wanted.cap.max_send_sge, wanted.cap.max_recv_sge, wanted.qp_type) =
                (1, 1, ibv_qp_type::IBV_QPT_RC);
            let mut this = Self { channel, completions, pair: None, port, chain: WrChain::default() };
            this.pair = Some(Handle::new((library.ibv_create_qp)(domain, &mut wanted))?);
            let fields = [mask::IBV_QP_PKEY_INDEX, mask::IBV_QP_PORT, mask::IBV_QP_ACCESS_FLAGS];
            this.change(ibv_qp_state::IBV_QPS_INIT, &fields, |to| {
                (to.port_num, to.pkey_index) = (port, partition);
                to.qp_access_flags =
                    ibv_access_flags::IBV_ACCESS_REMOTE_READ.0 | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
            })?;
            (0..RECEIVE_DEPTH).try_for_each(|_| this.expect_word())?;
            Ok(this)
        }
    }

    fn raw(&self) -> *mut ibv_qp {
        self.pair.as_ref().expect("a closed queue is not used").raw()
    }

    /// The calls of the data path, which go to the device's provider without a system call.
    fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context stays open, and its table does not change.
        unsafe { &(*self.channel.device.context.raw()).ops }
    }

    fn change(&self, state: u32, fields: &[mask], fill: impl FnOnce(&mut ibv_qp_attr)) -> io::Result<()> {
        // SAFETY: all zeros is a valid set of attributes.
        let mut to: ibv_qp_attr = unsafe { mem::zeroed() };
        to.qp_state = state;
        fill(&mut to);
        let fields = fields.iter().fold(mask::IBV_QP_STATE.0, |all, field| all | field.0);
        // SAFETY: the pair is alive.
        check(unsafe { (self.channel.device.library.ibv_modify_qp)(self.raw(), &mut to, fields as i32) })
    }

    fn expect_word(&self) -> io::Result<()> {
        let mut receive =
            ibv_recv_wr { wr_id: RECEIVED, next: ptr::null_mut(), sg_list: ptr::null_mut(), num_sge: 0 };
        let post = self.operations().post_recv.expect("every provider has it");
        // SAFETY: the request names no memory.
        check(unsafe { post(self.raw(), &mut receive, &mut ptr::null_mut()) })
    }

    /// # Safety
    /// As for [`Queue::post`].
    unsafe fn post_chain(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        let post = self.operations().post_send.expect("every provider has it");
        // SAFETY: the provider copies the chain before it returns.
        check(unsafe { post(self.raw(), first, &mut ptr::null_mut()) })
    }

    fn destroy_pair(&mut self) {
        if let Some(pair) = self.pair.take() {
            // SAFETY: this is its last use.
            unsafe { (self.channel.device.library.ibv_destroy_qp)(pair.raw()) };
        }
    }
}

impl Queue for Pair {
    fn number(&self) -> u32 {
        // SAFETY: the pair is alive.
        unsafe { (*self.raw()).qp_num }
    }

    fn connect(&mut self, path: &Path<'_>) -> io::Result<()> {
        let Path { ours, theirs, .. } = path;
        let reads = ours.reads.min(theirs.reads).max(1);
        let fields = [
            mask::IBV_QP_AV,
            mask::IBV_QP_PATH_MTU,
            mask::IBV_QP_DEST_QPN,
            mask::IBV_QP_RQ_PSN,
            mask::IBV_QP_MAX_DEST_RD_ATOMIC,
            mask::IBV_QP_MIN_RNR_TIMER,
        ];
        self.change(ibv_qp_state::IBV_QPS_RTR, &fields, |to| {
            to.path_mtu = ours.mtu.min(theirs.mtu).ilog2() - 7;
            (to.dest_qp_num, to.rq_psn) = (path.their_number, path.their_first_packet);
            (to.max_dest_rd_atomic, to.min_rnr_timer) = (reads, RNR_TIMER);
            let address = &mut to.ah_attr;
            (address.dlid, address.sl, address.port_num) = (theirs.lid, path.service_level, self.port);
            // RoCE needs the global header, and so does a virtual InfiniBand function.
            address.is_global = 1;
            address.grh.dgid.raw = theirs.gid.octets();
            (address.grh.sgid_index, address.grh.hop_limit) = (ours.gid_index, HOP_LIMIT);
            address.grh.traffic_class = path.traffic_class;
        })?;
        let fields = [
            mask::IBV_QP_SQ_PSN,
            mask::IBV_QP_TIMEOUT,
            mask::IBV_QP_RETRY_CNT,
            mask::IBV_QP_RNR_RETRY,
            mask::IBV_QP_MAX_QP_RD_ATOMIC,
        ];
        self.change(ibv_qp_state::IBV_QPS_RTS, &fields, |to| {
            (to.sq_psn, to.max_rd_atomic) = (path.our_first_packet, reads);
            (to.timeout, to.retry_cnt, to.rnr_retry) =
                (ack_timeout(path.timeout), RETRIES, RNR_RETRY_FOR_EVER);
        })
    }

    unsafe fn post(&mut self, requests: &[Request]) -> io::Result<()> {
        let first = self.chain.link(requests);
        // SAFETY: the caller vouches for the memory.
        unsafe { self.post_chain(first) }
    }

    fn send(&mut self, word: u32) -> io::Result<()> {
        // SAFETY: all zeros is an empty request.
        let mut request: ibv_send_wr = unsafe { mem::zeroed() };
        request.opcode = ibv_wr_opcode::IBV_WR_SEND_WITH_IMM;
        request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
        request.imm_data_invalidated_rkey_union.imm_data = word.to_be();
        // SAFETY: the request names no memory.
        unsafe { self.post_chain(&mut request) }
    }

    fn poll(&mut self, each: &mut dyn FnMut(Completion)) {
        if self.channel.device.is_gone.load(Relaxed) {
            return each(failed("its device was reset or removed"));
        }
        let poll = self.operations().poll_cq.expect("every provider has it");
        let mut entries = [const { MaybeUninit::<ibv_wc>::uninit() }; POLL_BATCH];
        loop {
            // SAFETY: it writes at most that many entries.
            let count =
                unsafe { poll(self.completions.raw(), POLL_BATCH as i32, entries.as_mut_ptr().cast()) };
            let Ok(count) = usize::try_from(count) else { return each(failed("it cannot be polled")) };
            for entry in entries[..count].iter().map(MaybeUninit::as_ptr) {
                // SAFETY: every entry has these two fields and the vendor's error, and that of a received word has the word.
                each(match unsafe { ((*entry).status, (*entry).wr_id) } {
                    (ibv_wc_status::IBV_WC_SUCCESS, RECEIVED) => match self.expect_word() {
                        // SAFETY: see above.
                        Ok(()) => Completion::Word(u32::from_be(unsafe {
                            (*entry).imm_data_invalidated_rkey_union.imm_data
                        })),
                        Err(_) => failed("it takes no more receives"),
                    },
                    (ibv_wc_status::IBV_WC_SUCCESS, _) => Completion::Done,
                    // SAFETY: see above.
                    (status, id) => explain(status, unsafe { (*entry).vendor_err }, id == RECEIVED),
                });
            }
            if count < POLL_BATCH {
                return;
            }
        }
    }

    fn arm(&mut self) {
        let notify = self.operations().req_notify_cq.expect("every provider has it");
        // SAFETY: the queue is alive. If the call fails, the rail's own deadline ends it.
        unsafe { notify(self.completions.raw(), 0) };
    }

    fn close(&mut self) {
        if self.pair.is_some() && self.change(ibv_qp_state::IBV_QPS_RESET, &[], |_| {}).is_err() {
            self.destroy_pair();
        }
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        if self.channel.device.process.is_current() {
            self.destroy_pair();
            // SAFETY: this is its last use.
            unsafe { (self.channel.device.library.ibv_destroy_cq)(self.completions.raw()) };
        }
    }
}

/// Returns the exponent with which all tries of a packet take at least this long. Firmware may have a higher floor.
fn ack_timeout(total: Duration) -> u8 {
    let units = total.as_nanos().div_ceil((ACK_TIMEOUT_UNIT * (u32::from(RETRIES) + 1)).as_nanos());
    units.next_power_of_two().ilog2().clamp(1, 31) as u8
}

/// Returns how long a device waits before it repeats a packet, if all tries take this long.
pub(crate) fn repeat_interval(total: Duration) -> Duration {
    ACK_TIMEOUT_UNIT * (1 << ack_timeout(total))
}

fn explain(status: u32, vendor_error: u32, is_receive: bool) -> Completion {
    let (cause, memory) = match status {
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR => {
            ("the peer does not answer (transport retry counter exceeded)", None)
        }
        ibv_wc_status::IBV_WC_LOC_QP_OP_ERR => ("it cannot send; its link may be down", None),
        ibv_wc_status::IBV_WC_WR_FLUSH_ERR => ("the device has stopped its queue", None),
        ibv_wc_status::IBV_WC_LOC_PROT_ERR => {
            ("the device cannot reach the local memory (local protection error)", Some(Side::Local))
        }
        ibv_wc_status::IBV_WC_REM_ACCESS_ERR | ibv_wc_status::IBV_WC_REM_OP_ERR => {
            ("the peer's device cannot reach its memory", Some(Side::Remote))
        }
        _ => ("the device reports an error; see the kernel's log", None),
    };
    // A receive names no memory, so its failure says nothing of the oldest chain's.
    Completion::Failed(Fault {
        cause,
        memory: memory.filter(|_| !is_receive),
        codes: Some((status, vendor_error)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponent_covers_the_timeout() {
        assert_eq!([450, 500, 3700, 5000].map(|ms| ack_timeout(Duration::from_millis(ms))), [14, 15, 17, 18]);
    }
}
