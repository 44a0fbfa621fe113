//! What the probes report, as safe values. The engine sees only these, so it is tested without a kernel.

use std::borrow::Cow;
use std::net::{Ipv6Addr, SocketAddr};

use mcptrace_common::{self as raw, class, flag, kind};

use crate::evidence::{Process, ProcessEvent, Time};
use crate::procfs::strings;

/// Indexes for the two things that a process does to a stream.
pub const READ: usize = 0;
pub const WRITE: usize = 1;

/// A pipe or socket, or the address of a TLS connection in a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stream {
    Pipe(u64),
    Socket(u64),
    Tls { pid: u32, address: u64 },
}

/// Who did something, and when.
#[derive(Clone, Copy, Debug, Default)]
pub struct Call {
    pub time: Time,
    pub pid: u32,
    pub thread: u32,
    pub fd: i32,
    /// [`READ`] or [`WRITE`].
    pub way: usize,
}

#[derive(Clone, Debug)]
pub struct Chunk<'a> {
    pub call: Call,
    pub stream: Stream,
    pub position: u64,
    /// The stream's bytes that have not fitted in the ring so far.
    pub lost: u64,
    /// Whether it begins its call's bytes.
    pub first: bool,
    /// When the TLS call began.
    pub entered: Time,
    pub content: Content<'a>,
}

#[derive(Clone, Debug)]
pub enum Content<'a> {
    Bytes(Cow<'a, [u8]>),
    /// Bytes that moved and could not be copied.
    Unseen(Unseen, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unseen {
    RingFull,
    Unreadable,
    Spliced,
    IoUring,
}

impl Chunk<'_> {
    pub fn length(&self) -> u64 {
        match &self.content {
            Content::Bytes(bytes) => bytes.len() as u64,
            Content::Unseen(_, length) => *length,
        }
    }

    pub fn into_owned(self) -> Chunk<'static> {
        let content = match self.content {
            Content::Bytes(bytes) => Content::Bytes(bytes.into_owned().into()),
            Content::Unseen(why, length) => Content::Unseen(why, length),
        };
        let Self { call, stream, position, lost, first, entered, .. } = self;
        Chunk { call, stream, position, lost, first, entered, content }
    }
}

/// What a socket is connected to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Peer {
    /// `pair`: made by `socketpair`, as a parent does for a child's standard streams.
    Unix {
        socket: Option<u64>,
        pair: bool,
    },
    Tcp {
        local: SocketAddr,
        remote: SocketAddr,
        network: u64,
    },
}

#[derive(Clone, Debug)]
pub enum Event<'a> {
    /// Comes before a socket's first chunk.
    Socket {
        call: Call,
        socket: u64,
        peer: Peer,
    },
    Chunk(Chunk<'a>),
    /// How far a stream has got, read from the kernel's table: it shows a loss that no later chunk follows.
    Progress {
        stream: Stream,
        way: usize,
        position: u64,
        lost: u64,
    },
    /// The process closed its descriptor, or freed its TLS connection.
    Closed(Call, Stream),
    /// The process found that the other end has gone.
    HungUp(Call, Stream),
    Process(Box<Process>),
    /// The process mapped code, which may be a TLS library.
    Mapped(u32),
    Compat(Call),
    /// When a process's TLS probes were, or will be, all in place. Pid 0 stands for every process.
    TlsProbes {
        pid: u32,
        ready: Time,
    },
    /// An event of the activity probes, whole.
    Activity(&'a [u8]),
}

/// Turns the kernel's time since boot into the time of day.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    boot: Time,
}

impl Clock {
    /// The offset is read once, so that a step of the system's clock cannot make a latency wrong.
    pub fn new() -> Self {
        Self { boot: Time(Time::now().0 - Self::since_boot() as i64) }
    }

    pub fn since_boot() -> u64 {
        let now = nix::time::ClockId::CLOCK_BOOTTIME.now().expect("Linux has this clock");
        std::time::Duration::from(now).as_nanos() as u64
    }

    pub fn at(self, since_boot: u64) -> Time {
        Time(self.boot.0.saturating_add_unsigned(since_boot))
    }

    pub fn now(self) -> Time {
        self.at(Self::since_boot())
    }
}

/// A type of `mcptrace_common`, for which any bytes are a valid value.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

// SAFETY: it wraps only the types of `mcptrace_common`, which are `repr(C)` and made of integers with no padding.
unsafe impl<T: Copy + 'static> aya::Pod for Plain<T> {}

/// Splits a type of `mcptrace_common` from the front of an event.
pub fn split<T: Copy + 'static>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (front, rest) = bytes.split_at_checked(size_of::<T>())?;
    // SAFETY: the bytes are as many as the type's, and valid for it: see `Plain`.
    Some((unsafe { front.as_ptr().cast::<Plain<T>>().read_unaligned() }.0, rest))
}

impl Stream {
    pub fn new(flags: u16, pid: u32, id: u64) -> Self {
        match flags {
            _ if flags & flag::TLS != 0 => Self::Tls { pid, address: id },
            _ if flags & flag::PIPE != 0 => Self::Pipe(id),
            _ => Self::Socket(id),
        }
    }
}

impl<'a> Event<'a> {
    /// `None` for an event that tells the engine nothing.
    pub fn decode(bytes: &'a [u8], clock: Clock) -> Option<Self> {
        let (head, _) = split::<raw::Head>(bytes)?;
        let way = usize::from(head.flags & flag::WRITE != 0);
        let call = Call {
            time: clock.at(head.time),
            pid: head.pid,
            thread: head.thread,
            fd: head.fd,
            way,
        };
        let stream = |id| Stream::new(head.flags, head.pid, id);
        Some(match head.kind {
            kind::DATA | kind::UNREADABLE | kind::SPLICED | kind::IO_URING => {
                let (chunk, rest) = split::<raw::Chunk>(bytes)?;
                let content = match head.kind {
                    kind::DATA => Content::Bytes(rest.get(..chunk.length as usize)?.into()),
                    kind::UNREADABLE => Content::Unseen(Unseen::Unreadable, chunk.length),
                    kind::SPLICED => Content::Unseen(Unseen::Spliced, chunk.length),
                    _ => Content::Unseen(Unseen::IoUring, 0),
                };
                let (first, entered) = (head.flags & flag::FIRST != 0, clock.at(chunk.entered));
                let raw::Chunk { position, lost, .. } = chunk;
                Self::Chunk(Chunk {
                    call,
                    stream: stream(chunk.stream),
                    position,
                    lost,
                    first,
                    entered,
                    content,
                })
            }
            kind::OBJECT => {
                let (object, _) = split::<raw::Object>(bytes)?;
                Self::Socket { call, socket: object.stream, peer: peer(&object)? }
            }
            kind::CLOSED => Self::Closed(call, stream(split::<raw::Ended>(bytes)?.0.stream)),
            kind::HUNG_UP => Self::HungUp(call, stream(split::<raw::Ended>(bytes)?.0.stream)),
            kind::FORK | kind::EXEC | kind::EXIT => {
                let (task, rest) = split::<raw::Task>(bytes)?;
                Self::Process(Box::new(process(&task, rest.get(..task.arguments as usize)?, clock)))
            }
            kind::MAPPED => Self::Mapped(head.pid),
            kind::COMPAT => Self::Compat(call),
            kind::ACTIVITY.. => Self::Activity(bytes),
            _ => return None,
        })
    }
}

fn peer(object: &raw::Object) -> Option<Peer> {
    let address = |bytes, port| SocketAddr::new(Ipv6Addr::from(bytes).to_canonical(), port);
    match object.class {
        class::UNIX => Some(Peer::Unix {
            socket: (object.peer != 0).then_some(object.peer),
            pair: object.named == 0,
        }),
        class::TCP => Some(Peer::Tcp {
            local: address(object.local_address, object.local_port),
            remote: address(object.remote_address, object.remote_port),
            network: object.network,
        }),
        _ => None,
    }
}

fn process(task: &raw::Task, arguments: &[u8], clock: Clock) -> Process {
    let event = match task.head.kind {
        kind::FORK => ProcessEvent::Start,
        kind::EXEC => ProcessEvent::Exec,
        _ => ProcessEvent::Exit,
    };
    let exited = event == ProcessEvent::Exit;
    Process {
        event: Some(event),
        time: Some(clock.at(task.head.time)),
        pid: task.head.pid,
        ppid: (task.ppid != 0).then_some(task.ppid),
        comm: strings(&task.comm).into_iter().next().unwrap_or_default(),
        cmdline: strings(arguments),
        uid: Some(task.uid),
        start_time: Some(clock.at(task.start)),
        start_ticks: Some(task.start / NANOSECONDS_A_TICK),
        container_pid: (task.own_pid != task.head.pid).then_some(task.own_pid),
        exit_code: (exited && libc::WIFEXITED(task.status)).then(|| libc::WEXITSTATUS(task.status)),
        exit_signal: (exited && libc::WIFSIGNALED(task.status))
            .then(|| libc::WTERMSIG(task.status)),
        ..Process::default()
    }
}

pub const NANOSECONDS_A_TICK: u64 = 10_000_000;
