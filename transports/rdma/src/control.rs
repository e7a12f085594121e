//! Messages that the two ends send on the rails themselves, because TCP may share the cable that was cut.

const NUMBER_BITS: u32 = 29;
/// The bits of a message that hold a rail's id, or the low bits of a generation.
pub(crate) const NUMBER_MASK: u32 = (1 << NUMBER_BITS) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// The rail that carries it works.
    Proven,
    /// Close your end of this rail.
    Disconnect(u32),
    Disconnected(u32),
    /// Stop using keys older than this generation.
    Invalidate(u32),
    Invalidated(u32),
    /// Your port has failed to reach the memory of your GPU.
    Exclude {
        gpu: u8,
        port: u8,
    },
}

impl Control {
    pub(crate) fn to_word(self) -> u32 {
        let (kind, number) = match self {
            Self::Proven => (0, 0),
            Self::Disconnect(rail) => (1, rail),
            Self::Disconnected(rail) => (2, rail),
            Self::Invalidate(generation) => (3, generation),
            Self::Invalidated(generation) => (4, generation),
            Self::Exclude { gpu, port } => (5, u32::from(gpu) << 8 | u32::from(port)),
        };
        kind << NUMBER_BITS | number & NUMBER_MASK
    }

    pub(crate) fn from_word(word: u32) -> Option<Self> {
        let number = word & NUMBER_MASK;
        let kinds = [
            Self::Proven,
            Self::Disconnect(number),
            Self::Disconnected(number),
            Self::Invalidate(number),
            Self::Invalidated(number),
            Self::Exclude { gpu: (number >> 8) as u8, port: number as u8 },
        ];
        kinds.get((word >> NUMBER_BITS) as usize).copied()
    }
}

/// Returns the generation nearest to `known` that has these low bits.
pub(crate) fn widen(low: u32, known: u64) -> u64 {
    let spare = u32::BITS - NUMBER_BITS;
    let ahead = (low.wrapping_sub(known as u32) << spare) as i32 >> spare;
    known.saturating_add_signed(ahead.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generation_survives_the_wrapping_of_its_low_bits() {
        for (sent, known) in [(5, 3), (3, 5), ((1 << 29) + 1, (1 << 29) - 2), ((1 << 40) - 1, (1 << 40) + 7)]
        {
            let Some(Control::Invalidate(low)) =
                Control::from_word(Control::Invalidate(sent as u32).to_word())
            else {
                panic!()
            };
            assert_eq!(widen(low, known), sent);
        }
    }
}
