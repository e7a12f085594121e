//! Cuts a payload with device memory in it into rounds that each fit half of a [`Stage`].

use kvferry_shard::{Piece, Readable, Writable};
use kvferry_wire::Result;

use crate::device::{Direction, Ordinal};
use crate::hops::{BATCH_HOPS, Hops};
use crate::locate::{Located, locate, take};
use crate::stage::Stage;

/// Whether none of the pieces is on a GPU.
pub fn is_on_host<Access: Copy>(pieces: &[Piece<'_, Access>]) -> bool {
    Rounds::of(pieces).is_none()
}

/// A round uses the same half of the stage as the one before the last, which must be over by then.
pub struct Rounds<'a, Access> {
    /// The next piece is the last.
    rest: Vec<Located<'a, Access>>,
    first_gpu: Ordinal,
    made: u64,
}

pub struct Round<'a, Access> {
    /// All in host memory: the caller's own host pieces, and the stage in place of the others.
    pub pieces: Vec<Piece<'a, Access>>,
    /// They come before the pieces are sent, or after they have been received.
    pub copies: Hops<'a>,
}

impl<'a, Access: Copy> Rounds<'a, Access> {
    /// `None` if the pieces are all host memory. Without a GPU driver that takes one load to find out.
    pub fn of(pieces: &[Piece<'a, Access>]) -> Option<Self> {
        let mut rest = locate(pieces)?;
        let first_gpu = rest.iter().find_map(|located| located.gpu)?;
        rest.reverse();
        Some(Self { rest, first_gpu, made: 0 })
    }

    pub async fn stage(&self) -> Result<Stage> {
        Stage::take(self.first_gpu).await
    }

    /// `add_copy` is given a device piece and its offset in this round's half.
    fn next<'s>(
        &mut self,
        stage: &'s Stage,
        add_copy: impl Fn(&mut Hops<'s>, Ordinal, Piece<'s, Access>, u64),
    ) -> Option<Round<'s, Access>>
    where
        'a: 's,
    {
        self.rest.last()?;
        let (mut pieces, mut copies) = (Vec::new(), Hops::default());
        // The stage's bytes from `start` to `used` are not among the pieces yet.
        let (mut start, mut used, mut hops) = (0, 0, 0);
        let staged = |start, end| (start < end).then(|| stage.piece(self.made, start, end - start));
        while let Some(next) = self.rest.last().filter(|_| hops < BATCH_HOPS) {
            let room = if next.gpu.is_some() { stage.half_bytes() - used } else { u64::MAX };
            match take(&mut self.rest, room) {
                None => break,
                Some(Located { piece, gpu: Some(gpu) }) => {
                    add_copy(&mut copies, gpu, piece, used);
                    (used, hops) = (used + piece.length(), hops + 1);
                }
                Some(Located { piece, gpu: None }) => {
                    pieces.extend(staged(start, used).into_iter().chain([piece]));
                    start = used;
                }
            }
        }
        pieces.extend(staged(start, used));
        self.made += 1;
        Some(Round { pieces, copies })
    }
}

impl<'a> Rounds<'a, Readable> {
    pub fn next_to_send<'s>(&mut self, stage: &'s Stage) -> Option<Round<'s, Readable>>
    where
        'a: 's,
    {
        let round = self.made;
        self.next(stage, |copies, gpu, piece, offset| {
            copies.push(gpu, Direction::ToHost, piece, stage.piece(round, offset, piece.length()));
        })
    }
}

impl<'a> Rounds<'a, Writable> {
    pub fn next_to_receive<'s>(&mut self, stage: &'s Stage) -> Option<Round<'s, Writable>>
    where
        'a: 's,
    {
        let round = self.made;
        self.next(stage, |copies, gpu, piece, offset| {
            copies.push(gpu, Direction::ToDevice, stage.piece(round, offset, piece.length()), piece);
        })
    }
}
