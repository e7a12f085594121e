//! The part of libibverbs' ABI that is in use, under rdma-sys's names.
//!
//! rdma-sys needs libclang 14 or older and two development packages, and links the library. These need nothing.
//! With the feature `rdma-sys`, its types take their place, and tests compare every field and constant.
#![allow(non_camel_case_types, dead_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};

macro_rules! structs {
    ($($kind:tt $name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name { $(pub $field: $type),+ }
        )+

        #[cfg(all(test, feature = "rdma-sys"))]
        #[test]
        fn every_field_is_where_rdma_sys_has_it() {
            use std::mem::offset_of;
            $(
                assert_eq!(align_of::<$name>(), align_of::<rdma_sys::$name>(), stringify!($name));
                if !READ_THROUGH_POINTERS.contains(&stringify!($name)) {
                    assert_eq!(size_of::<$name>(), size_of::<rdma_sys::$name>(), stringify!($name));
                }
                $(assert_eq!(offset_of!($name, $field), offset_of!(rdma_sys::$name, $field), stringify!($field));)+
            )+
        }
    };
}

macro_rules! constants {
    (
        $(enum $module:ident { $($name:ident = $value:expr),+ $(,)? })+
        $(flags $set:ident { $($flag:ident = $bit:expr),+ $(,)? })+
    ) => {
        $(pub mod $module { $(pub const $name: u32 = $value;)+ })+
        $(
            pub struct $set(pub u32);

            impl $set { $(pub const $flag: Self = Self(1 << $bit);)+ }
        )+

        #[cfg(all(test, feature = "rdma-sys"))]
        #[test]
        fn every_constant_is_rdma_sys_s() {
            $($(assert_eq!($module::$name, rdma_sys::$module::$name);)+)+
            $($(assert_eq!($set::$flag.0, rdma_sys::$set::$flag.0, stringify!($flag));)+)+
        }
    };
}

/// Only the library makes these, so their ends are left out.
const READ_THROUGH_POINTERS: [&str; 3] = ["ibv_context", "ibv_cq", "ibv_qp"];

pub enum ibv_device {}
pub enum ibv_pd {}

type Unused = *mut c_void;
type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
type NotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
type Post<Request> = unsafe extern "C" fn(*mut ibv_qp, *mut Request, *mut *mut Request) -> c_int;

structs! {
    struct ibv_context_ops {
        _compat_query_device: [Unused; 11],
        poll_cq: Option<PollCq>,
        req_notify_cq: Option<NotifyCq>,
        _compat_cq_event: [Unused; 12],
        post_send: Option<Post<ibv_send_wr>>,
        post_recv: Option<Post<ibv_recv_wr>>,
        _compat_create_ah: [Unused; 5],
    }
    struct ibv_context { device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int }
    struct ibv_comp_channel { context: *mut ibv_context, fd: c_int, refcnt: c_int }
    struct ibv_cq { context: *mut ibv_context }
    struct ibv_qp {
        context: *mut ibv_context, qp_context: Unused, pd: *mut ibv_pd, send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq, srq: Unused, handle: u32, qp_num: u32,
    }
    struct ibv_mr {
        context: *mut ibv_context, pd: *mut ibv_pd, addr: Unused, length: usize, handle: u32, lkey: u32, rkey: u32,
    }
    struct ibv_device_attr {
        fw_ver: [c_char; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: [u32; 10], max_mr: [c_int; 2], max_qp_rd_atom: c_int, max_ee_rd_atom: [c_int; 2],
        max_qp_init_rd_atom: c_int, max_ee_init_rd_atom: [c_int; 16], max_pkeys: u16, local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    struct ibv_port_attr {
        state: c_uint, max_mtu: c_uint, active_mtu: c_uint, gid_tbl_len: c_int, port_cap_flags: u32,
        max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32, pkey_tbl_len: u16, lid: u16, sm_lid: u16,
        lmc: [u8; 8], link_layer: u8, flags: u8, port_cap_flags2: u16,
    }
    struct ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }
    struct ibv_qp_init_attr {
        qp_context: Unused, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: Unused, cap: ibv_qp_cap,
        qp_type: c_uint, sq_sig_all: c_int,
    }
    union ibv_gid { raw: [u8; 16], global: [u64; 2] }
    struct ibv_global_route { dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    struct ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    struct ibv_qp_attr {
        qp_state: c_uint, cur_qp_state: c_uint, path_mtu: c_uint, path_mig_state: c_uint, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: c_uint, cap: ibv_qp_cap, ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr, pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8,
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }
    struct ibv_sge { addr: u64, length: u32, lkey: u32 }
    union imm_data_invalidated_rkey_union_t { imm_data: u32 }
    struct rdma_t { remote_addr: u64, rkey: u32 }
    union wr_t { rdma: rdma_t, atomic: [u64; 4] }
    struct ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: c_uint,
        send_flags: c_uint, imm_data_invalidated_rkey_union: imm_data_invalidated_rkey_union_t, wr: wr_t,
        qp_type: u32, bind_mw_tso_union: [u64; 6],
    }
    struct ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
    struct ibv_wc {
        wr_id: u64, status: c_uint, opcode: c_uint, vendor_err: u32, byte_len: u32,
        imm_data_invalidated_rkey_union: imm_data_invalidated_rkey_union_t, qp_num: u32, src_qp: u32,
        wc_flags: c_uint, pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8,
    }
}

constants! {
    enum ibv_port_state { IBV_PORT_ACTIVE = 4 }
    enum ibv_qp_type { IBV_QPT_RC = 2 }
    enum ibv_qp_state { IBV_QPS_RESET = 0, IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3 }
    enum ibv_wr_opcode { IBV_WR_RDMA_WRITE = 0, IBV_WR_SEND_WITH_IMM = 3, IBV_WR_RDMA_READ = 4 }
    enum ibv_wc_status {
        IBV_WC_SUCCESS = 0, IBV_WC_LOC_QP_OP_ERR = 2, IBV_WC_LOC_PROT_ERR = 4, IBV_WC_WR_FLUSH_ERR = 5,
        IBV_WC_REM_ACCESS_ERR = 10, IBV_WC_REM_OP_ERR = 11, IBV_WC_RETRY_EXC_ERR = 12,
    }
    flags ibv_send_flags { IBV_SEND_SIGNALED = 1 }
    flags ibv_access_flags {
        IBV_ACCESS_LOCAL_WRITE = 0, IBV_ACCESS_REMOTE_WRITE = 1, IBV_ACCESS_REMOTE_READ = 2,
        IBV_ACCESS_RELAXED_ORDERING = 20,
    }
    flags ibv_qp_attr_mask {
        IBV_QP_STATE = 0, IBV_QP_ACCESS_FLAGS = 3, IBV_QP_PKEY_INDEX = 4, IBV_QP_PORT = 5, IBV_QP_AV = 7,
        IBV_QP_PATH_MTU = 8, IBV_QP_TIMEOUT = 9, IBV_QP_RETRY_CNT = 10, IBV_QP_RNR_RETRY = 11, IBV_QP_RQ_PSN = 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 13, IBV_QP_MIN_RNR_TIMER = 15, IBV_QP_SQ_PSN = 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 17, IBV_QP_DEST_QPN = 20,
    }
}
