//! What a process writes to its standard error, whatever kind of file that is.

use crate::Head;

/// The kind of a [`Text`].
pub const TEXT: u16 = 32;
/// The kind of a [`Tail`].
pub const TAIL: u16 = 33;

/// The length of the period for which a process has a budget, in nanoseconds.
pub const PERIOD: u64 = 1_000_000_000;
/// The bytes that a process may send in one period. Of the rest, only the last [`TAIL_SIZE`] are kept.
pub const BUDGET: u64 = 32 << 10;
/// A shorter write counts as this many bytes, so that the number of events is bounded too.
pub const MIN_COST: u64 = 32;
/// The most bytes that follow a [`Text`].
pub const MAX_TEXT: usize = 16 << 10;
/// A power of two.
pub const TAIL_SIZE: usize = 8 << 10;

/// Bytes that were written within the budget. They follow it, to the end of the event.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "pod", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Text {
    pub head: Head,
    /// Identifies the file, as [`File::id`](crate::startup::File::id) does.
    pub file: u64,
    /// The bytes before these that were not kept.
    pub skipped: u64,
}

/// The last bytes that a process wrote beyond its budget. It is both an event and the value of the `TAILS` map.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "pod", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Tail {
    /// Its time is that of the latest write.
    pub head: Head,
    pub file: u64,
    /// When the budget ran out. It tells one tail of a process from the next.
    pub began: u64,
    /// The bytes written since then. Byte `n` of them is at `text[n % TAIL_SIZE]` until it is overwritten.
    pub written: u64,
    pub text: [u8; TAIL_SIZE],
    /// Never used. A verifier cannot see that a copy stops at the end of `text`, so it needs room beyond it.
    pub spare: [u8; TAIL_SIZE],
}

/// A descriptor that a process has made a duplicate of its standard error. The value of the `DUPLICATES` map.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "pod", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Duplicate {
    pub pid: u32,
    pub fd: i32,
}

/// The entries of the `DUPLICATES` map, whose index is a pid modulo this.
pub const DUPLICATE_SLOTS: u32 = 8192;
