//! The events of `--activity` and `diagnose`, and the table that tells the probes how to read each system call.

use crate::Head;

/// System call numbers are below this.
pub const MAX_CALLS: u32 = 1024;
/// A call that succeeds and touches no file or peer is reported if it took this many nanoseconds.
pub const NOTICEABLE: u64 = 1_000_000;
/// The most bytes of a path, or of a DNS message, that an event carries.
pub const MAX_PIECE: usize = 4096;
/// In a [`Shape`]: the call has no such argument.
pub const NONE: u8 = 7;

/// Values of [`Shape::action`].
pub mod action {
    /// Reported when it fails or takes time.
    pub const OTHER: u8 = 0;
    /// Always reported.
    pub const CHANGE: u8 = 1;
    /// Its result is a descriptor.
    pub const OPEN: u8 = 2;
    pub const EXEC: u8 = 3;
    /// It moves bytes through its descriptor.
    pub const TRANSFER: u8 = 4;
    /// Its second and third arguments are a socket address and its length.
    pub const CONNECT: u8 = 5;
    pub const GET_OPTION: u8 = 6;
    /// It fails in the ordinary course of things, so only its time counts.
    pub const WAIT: u8 = 7;
}

/// Values of [`Shape::payload`]: where a DNS message would be.
pub mod payload {
    pub const NEVER: u8 = 0;
    pub const BUFFER: u8 = 1;
    /// A buffer, and an address in the fifth argument.
    pub const ADDRESSED: u8 = 2;
    pub const MESSAGE: u8 = 3;
    pub const MESSAGES: u8 = 4;
}

/// How to read a system call. Arguments are named by their index, or [`NONE`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "pod", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Shape {
    pub action: u8,
    pub payload: u8,
    pub fd: u8,
    /// The descriptor that a call such as `sendfile` writes to.
    pub to_fd: u8,
    /// Each path, and the descriptor of the folder that it is relative to.
    pub paths: [u8; 2],
    pub folders: [u8; 2],
}

/// The value of the `THREADS` map, whose key is a thread id as the tracer sees it.
pub type Entered = u64;

/// A system call that has returned, or a `close` of a connected socket that is about to begin.
///
/// Four pieces follow it. For a path they are the names of its folder's components, last first, and then the path as
/// it was given; and the same for a second path. Each name ends with a NUL. For a socket they are an address, and up
/// to two DNS messages.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "pod", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Call {
    /// Here `thread` is as the tracer sees it.
    pub head: Head,
    /// 0 if the call began before the probes were attached.
    pub entered: u64,
    pub result: i64,
    /// The call's six; then an opened file's flags or a socket's pending error; then -1, which [`NONE`] selects.
    pub arguments: [u64; 8],
    /// Of the descriptor, as are `mode` and `socket`.
    pub inode: u64,
    pub socket: Socket,
    pub lengths: [u16; 4],
    /// These three are set for a call that failed.
    pub uid: u32,
    pub gid: u32,
    pub mount_namespace: u32,
    pub number: u16,
    pub mode: u16,
}

/// A bit of [`Head::flags`]: a path was too long or could not be read.
pub const CUT: u16 = 0x100;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "pod", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Socket {
    /// An IPv4 address takes the first four bytes.
    pub remote: [u8; 16],
    pub port: u16,
    pub family: u16,
    pub kind: u16,
    /// TCP's state.
    pub state: u16,
}
