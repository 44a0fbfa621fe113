//! The events that show how a server was started or reached, why that failed, and who stopped it.

use crate::Head;

/// The kind of a [`Standard`].
pub const STANDARD: u16 = 34;
/// The kinds of a [`Launch`]: `execve` failed, a search of `PATH` found nothing, or the working folder was unusable.
pub const EXEC_FAILED: u16 = 35;
pub const SEARCH_FAILED: u16 = 36;
pub const FOLDER_FAILED: u16 = 37;
/// The kind of a [`Connect`].
pub const CONNECT: u16 = 38;
/// The kind of a [`Signal`].
pub const SIGNAL: u16 = 39;
/// The kind of a [`Launch`] that may be no launch at all: a program was looked for in one folder, and is not there.
pub const PROGRAM_MISSED: u16 = 40;

/// What a descriptor refers to.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "pod", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct File {
    /// For a pipe or a socket, its stream. Any other file is numbered as a pipe is. 0 if the descriptor is closed.
    pub id: u64,
    /// The stream of a Unix socket's peer, or 0.
    pub peer: u64,
    /// One of [`class`](crate::class). A socket that is not a Unix socket is `OTHER`.
    pub class: u64,
}

/// A process's standard input, output and error. It is sent when the process runs a program, and when it ends badly.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "pod", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Standard {
    pub head: Head,
    pub files: [File; 3],
}

/// The most words that follow a [`Launch`], and the most bytes in each.
pub const MAX_WORDS: u32 = 32;
pub const MAX_WORD: usize = 1024;

/// A step of starting a program has failed. The path follows, and then the program's arguments, each with its NUL.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "pod", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Launch {
    /// Its `files` are all closed where the parent gave up before it made a child.
    pub standard: Standard,
    pub error: u64,
}

/// The outcome of an outgoing TCP connection.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "pod", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Connect {
    pub head: Head,
    /// When it was begun.
    pub began: u64,
    /// IPv6, or IPv4 mapped into it.
    pub address: [u8; 16],
    pub port: u16,
    /// Not 0 if the peer accepted it.
    pub established: u16,
    /// 0 where it failed because the process gave up waiting.
    pub error: u32,
}

/// A signal that asks a process to end was sent to [`Head::pid`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "pod", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Signal {
    pub head: Head,
    pub number: u32,
    /// 0 for the kernel, which includes a terminal, and for a process that the tracer cannot see.
    pub sender: u32,
}
