//! Reading and writing a caller's pieces a slice at a time, as a cipher does. A bad address is an error and not a crash.
#![allow(unsafe_code)]

use std::ptr;

use kvferry_shard::{Cursor, Piece, Readable, Sink, Source, Writable};
use kvferry_wire::Result;

use crate::access::{Use, is_accessible};
use crate::{DeviceAccess, Direction, cpu_copy as cpu, host_copy};

/// Pieces of host memory, and how far they have been read or written.
pub struct PieceCursor<'p, 'a, Access> {
    rest: Cursor<'p, 'a, Access>,
    /// Otherwise the kernel makes the copies.
    is_accessible: bool,
}

pub type PieceReader<'p, 'a> = PieceCursor<'p, 'a, Readable>;
pub type PieceWriter<'p, 'a> = PieceCursor<'p, 'a, Writable>;

impl<'p, 'a, A: DeviceAccess> PieceCursor<'p, 'a, A> {
    pub fn new(pieces: &'p [Piece<'a, A>]) -> Self {
        let wanted = if A::DIRECTION == Direction::ToHost { Use::Read } else { Use::Write };
        Self { rest: Cursor::new(pieces), is_accessible: is_accessible(pieces, wanted) }
    }

    /// Copies between `flat` and the next bytes, of which there must be as many.
    fn copy(&mut self, flat: Piece<'_, A::Opposite>) -> Result<()> {
        let (mut done, total) = (0, flat.length() as usize);
        while done < total {
            let next = self.rest.peek().expect("the pieces are long enough");
            let length = (next.length() as usize).min(total - done);
            let (piece, flat) = (next.within(0, length), flat.within(done, length));
            if self.is_accessible {
                let ends = [piece.address() as usize, flat.address() as usize];
                let [from, to] = if A::DIRECTION == Direction::ToHost { ends } else { [ends[1], ends[0]] };
                let (from, to) = (ptr::with_exposed_provenance(from), ptr::with_exposed_provenance_mut(to));
                // SAFETY: the pieces were checked, `flat` is a slice, and the borrows keep both mapped.
                unsafe { cpu::copy(from, to, length, 0..0, false) };
            } else {
                host_copy::copy(flat, &[piece])?;
            }
            self.rest.advance(length);
            done += length;
        }
        cpu::fence();
        Ok(())
    }
}

impl PieceReader<'_, '_> {
    pub fn read(&mut self, into: &mut [u8]) -> Result<()> {
        self.copy(Sink::from(into))
    }
}

impl PieceWriter<'_, '_> {
    pub fn write(&mut self, from: &[u8]) -> Result<()> {
        self.copy(Source::from(from))
    }
}
