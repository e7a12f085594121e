//! How many bytes a TCP socket may have under way.
//!
//! The kernel lets that grow to some MiB, even on a path that needs far less. Copied bytes have then left the caches
//! before a receiver on the same host reads them. Spliced bytes are in no cache either way, and only gain from the
//! fewer wake-ups of a large buffer.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::os::fd::AsRawFd;

use socket2::Socket;

use crate::nearness::is_near;

/// On a network that is near too, it still fills 400 Gb/s.
const SHORT_BYTES: usize = 1536 << 10;
/// A smaller payload is best left to go into the socket at once.
const LEAST_PAYLOAD_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    KernelsChoice,
    Short,
    /// As before Linux 5.14, or under a low `net.core.wmem_max`.
    Refused,
}

#[derive(Default)]
pub(crate) struct Backlog(Cell<State>);

impl Backlog {
    pub(crate) fn suit(&self, socket: &Socket, bytes: u64, is_copied: bool) {
        self.choose(socket, bytes, is_copied, || is_near(socket));
    }

    fn choose(&self, socket: &Socket, bytes: u64, is_copied: bool, is_near: impl Fn() -> bool) {
        let wants_short = is_copied && bytes >= LEAST_PAYLOAD_BYTES;
        let changed = match self.0.get() {
            State::KernelsChoice if wants_short && is_near() => shorten(socket).map(|()| State::Short),
            State::Short if !wants_short && bytes > SHORT_BYTES as u64 => {
                unlock(socket).map(|()| State::KernelsChoice)
            }
            _ => return,
        };
        self.0.set(changed.unwrap_or(State::Refused));
    }
}

fn shorten(socket: &Socket) -> io::Result<()> {
    // First, since it must be possible to undo.
    unlock(socket)?;
    // The kernel doubles it.
    socket.set_send_buffer_size(SHORT_BYTES / 2)?;
    if socket.send_buffer_size()? < SHORT_BYTES {
        unlock(socket)?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(())
}

/// Hands the buffers' sizes back to the kernel.
fn unlock(socket: &Socket) -> io::Result<()> {
    let none: libc::c_int = 0;
    let (value, length) = ((&raw const none).cast(), size_of_val(&none) as libc::socklen_t);
    // SAFETY: the kernel reads `length` bytes.
    let code =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_BUF_LOCK, value, length) };
    if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    const LARGE: u64 = LEAST_PAYLOAD_BYTES;

    /// Its peer reads all that comes.
    fn connected() -> Socket {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut peer, _) = listener.accept().unwrap();
        std::thread::spawn(move || while peer.read(&mut [0; 1 << 16]).is_ok_and(|bytes| bytes > 0) {});
        socket.into()
    }

    fn buffer_after_traffic(mut socket: &Socket) -> usize {
        socket.write_all(&vec![0; 64 << 20]).unwrap();
        socket.send_buffer_size().unwrap()
    }

    #[test]
    fn only_a_large_copy_to_a_near_peer_gets_a_short_backlog_and_others_get_the_kernels_back() {
        let (socket, backlog) = (connected(), Backlog::default());
        let usual = buffer_after_traffic(&socket);
        for (bytes, is_copied, is_near) in
            [(LARGE - 1, true, true), (LARGE, false, true), (LARGE, true, false)]
        {
            backlog.choose(&socket, bytes, is_copied, || is_near);
            assert_eq!(backlog.0.get(), State::KernelsChoice);
        }
        backlog.choose(&socket, LARGE, true, || true);
        let is_allowed = shorten(&connected()).is_ok();
        assert_eq!(backlog.0.get(), if is_allowed { State::Short } else { State::Refused });
        if is_allowed {
            // The header of the next request changes nothing.
            backlog.choose(&socket, 0, true, || true);
            assert_eq!(buffer_after_traffic(&socket), SHORT_BYTES);
        }
        backlog.choose(&socket, LARGE, false, || true);
        assert!(buffer_after_traffic(&socket) > SHORT_BYTES || usual <= SHORT_BYTES);
    }
}
