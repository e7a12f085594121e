//! What the kernel knows of the distance to a TCP socket's peer. It changes only speed.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use socket2::Socket;

/// Containers of one host are nearer than this.
const NEAR_MICROSECONDS: u32 = 25;

pub(crate) fn is_near(socket: &Socket) -> bool {
    least_round_trip(socket) <= NEAR_MICROSECONDS
}

/// Whether it is near, and no NIC's queue has delivered its packets.
pub(crate) fn is_within_host(socket: &Socket) -> bool {
    // SAFETY: any bytes are a number.
    is_near(socket)
        && unsafe { read_option(socket, libc::SOL_SOCKET, libc::SO_INCOMING_NAPI_ID, u32::MAX) } == 0
}

/// In microseconds. It is `u32::MAX` until one has been measured.
fn least_round_trip(socket: &Socket) -> u32 {
    // SAFETY: any bytes are a `tcp_info`.
    unsafe {
        let unknown = libc::tcp_info { tcpi_min_rtt: u32::MAX, ..std::mem::zeroed() };
        read_option(socket, libc::SOL_TCP, libc::TCP_INFO, unknown).tcpi_min_rtt
    }
}

/// What the kernel does not fill in stays as it is in `value`. An emulated one may fill in only a part.
///
/// # Safety
/// Any bytes must be a valid `T`.
unsafe fn read_option<T>(socket: &Socket, level: libc::c_int, name: libc::c_int, mut value: T) -> T {
    let mut length = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes.
    unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut value).cast(), &mut length) };
    value
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use socket2::{Domain, Type};

    use super::*;

    #[test]
    fn only_a_connection_has_a_distance() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connected = TcpStream::connect(listener.local_addr().unwrap()).unwrap().into();
        assert!(least_round_trip(&connected) < u32::MAX);
        assert!(!is_within_host(&Socket::new(Domain::IPV4, Type::STREAM, None).unwrap()));
    }
}
