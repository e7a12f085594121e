//! Requests as the linked list that a provider takes.

use std::{mem, ptr};

use super::sys::*;
use crate::nic::Request;

/// Its memory is reused for every post.
#[derive(Default)]
pub struct WrChain(Vec<(ibv_send_wr, ibv_sge)>);

// SAFETY: its pointers are only followed during the post that wrote them.
unsafe impl Send for WrChain {}

impl WrChain {
    /// Returns the first work request, which is valid until the next call. Only the last is signalled.
    pub fn link(&mut self, requests: &[Request]) -> *mut ibv_send_wr {
        assert!(!requests.is_empty());
        if self.0.len() < requests.len() {
            // SAFETY: all zeros is an empty request.
            self.0.resize_with(requests.len(), || unsafe { mem::zeroed() });
        }
        let (chain, mut next) = (self.0.as_mut_ptr(), ptr::null_mut());
        for (index, request) in requests.iter().enumerate().rev() {
            // SAFETY: the chain is long enough, and each link is borrowed once.
            let (link, piece) = unsafe { &mut *chain.add(index) };
            *piece = ibv_sge { addr: request.local, length: request.length, lkey: request.local_key };
            (link.next, link.sg_list, link.num_sge) = (next, piece, 1);
            link.opcode = if request.write {
                ibv_wr_opcode::IBV_WR_RDMA_WRITE
            } else {
                ibv_wr_opcode::IBV_WR_RDMA_READ
            };
            link.send_flags = if next.is_null() { ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 };
            link.wr.rdma = rdma_t { remote_addr: request.remote, rkey: request.remote_key };
            next = link;
        }
        next
    }
}
