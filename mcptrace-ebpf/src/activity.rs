//! Files, programs, connections and slow calls, for `--activity` and `diagnose`. No file's content is read.

use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, LruHashMap};
use aya_ebpf::programs::RawTracePointContext;
use mcptrace_common::activity::{
    Call, Entered, MAX_CALLS, NONE, NOTICEABLE, Shape, action, payload,
};
use mcptrace_common::{Head, kind};

use crate::arch::{Syscall, call};
use crate::copy::{MESSAGE_IOVECS, MESSAGE_LENGTH, MESSAGE_SIZE};
use crate::events::{self, now, report};
use crate::kernel::{Failed, Result, current_task, file_of, offset, read, read_user};
use crate::pieces::{self, Draft};
use crate::process;
use crate::streams::{AF_INET, AF_INET6, S_IFIFO, S_IFMT, S_IFSOCK, SOCK_STREAM};

const EINTR: i64 = -4;
const EAGAIN: i64 = -11;
/// The kernel's own codes for a call that it will restart begin here.
const ERESTARTSYS: i64 = -512;
const S_IFREG: u16 = 0o100000;
const SOL_SOCKET: u32 = 1;
const SO_ERROR: u32 = 4;
const DNS_PORT: u16 = 53;

/// Userspace fills it.
#[map]
static SHAPES: Array<Shape> = Array::with_max_entries(MAX_CALLS, 0);

/// When each thread entered the call that it is in; 0 between calls. The loader sets its size, and the next one's.
#[map]
static THREADS: LruHashMap<u32, Entered> = LruHashMap::with_max_entries(1, 0);

/// The processes and descriptors on which `connect` was called.
#[map]
static CONNECTED: LruHashMap<[u32; 2], u8> = LruHashMap::with_max_entries(1, 0);

#[raw_tracepoint(tracepoint = "sys_enter")]
pub fn activity_enter(context: RawTracePointContext) -> i32 {
    let Some(pid) = process::target() else { return 0 };
    report(try_enter(pid, context.arg(1)))
}

#[inline(always)]
fn try_enter(pid: u32, number: u64) -> Result {
    let thread = process::visible_thread()?;
    match THREADS.get_ptr_mut(thread) {
        // SAFETY: the entries are preallocated, and only this thread writes its own.
        Some(entered) => unsafe { *entered = now() },
        None => THREADS.insert(thread, now(), 0).map_err(|_| Failed)?,
    }
    if number != call::CLOSE {
        return Ok(());
    }
    // Only before the close can it be seen that the socket was still waiting for its peer.
    let fd = Syscall::current().arguments()[0] as i32;
    if CONNECTED.get_ptr([pid, fd as u32]).is_some() {
        let _ = CONNECTED.remove([pid, fd as u32]);
        let head = Head { thread, ..events::head(kind::ACTIVITY, 0, pid, fd) };
        let mut call = Call { head, entered: head.time, number: number as u16, ..Call::default() };
        describe(&mut call, file_of(fd)?);
        events::send(&call);
    }
    Ok(())
}

#[raw_tracepoint(tracepoint = "sys_exit")]
pub fn activity_exit(context: RawTracePointContext) -> i32 {
    let Some(pid) = process::target() else { return 0 };
    report(try_exit(pid, context.arg(1)))
}

#[inline(always)]
fn try_exit(pid: u32, result: i64) -> Result {
    let (thread, time) = (process::visible_thread()?, now());
    // SAFETY: as in `try_enter`.
    let entered = THREADS.get_ptr_mut(thread).map_or(0, |entered| unsafe { entered.replace(0) });
    let syscall = Syscall::current();
    let Some(shape) = SHAPES.get(syscall.number() as u32).filter(|_| !syscall.is_compat()) else {
        return Ok(());
    };
    let failed = result < 0 && result > ERESTARTSYS && result != EAGAIN && result != EINTR;
    let notable = time - entered >= NOTICEABLE || (failed && shape.action != action::WAIT);
    if !notable && matches!(shape.action, action::OTHER | action::WAIT) {
        return Ok(());
    }
    let draft = pieces::begin()?;
    let [a, b, c, d, e, f] = syscall.arguments();
    draft.call = Call {
        head: Head { kind: kind::ACTIVITY, flags: 0, pid, thread, fd: -1, time },
        entered,
        result,
        arguments: [a, b, c, d, e, f, 0, u64::MAX],
        number: syscall.number() as u16,
        ..Call::default()
    };
    if failed {
        identify(&mut draft.call);
    }
    if shape.paths[0] != NONE {
        named(draft, shape);
    } else if !through_descriptor(draft, shape) && !notable {
        return Ok(());
    }
    pieces::send(draft);
    Ok(())
}

#[inline(always)]
fn argument(draft: &Draft, index: u8) -> u64 {
    draft.call.arguments[usize::from(index & 7)]
}

/// Adds whose call it was. A short-lived process is gone before userspace could ask `/proc`.
#[inline(never)]
fn identify(call: &mut Call) {
    let task = current_task();
    let credentials = read(task, offset!(task_cred)).unwrap_or(0);
    call.uid = read(credentials, offset!(cred_fsuid)).unwrap_or(u32::MAX);
    call.gid = read(credentials, offset!(cred_fsgid)).unwrap_or(u32::MAX);
    call.mount_namespace = read(task, offset!(task_namespaces))
        .and_then(|namespaces| read(namespaces, offset!(namespaces_mount)))
        .and_then(|namespace| read(namespace, offset!(mount_namespace_inode)))
        .unwrap_or(0);
}

/// Adds the paths of a call that takes some. What was opened or run is named as the kernel found it.
#[inline(always)]
fn named(draft: &mut Draft, shape: &Shape) {
    let result = draft.call.result;
    if shape.action == action::OPEN && result >= 0 {
        let file = file_of(result as i32).unwrap_or(0);
        describe(&mut draft.call, file);
        draft.call.arguments[6] = read::<u32>(file, offset!(file_mode)).unwrap_or(0).into();
        pieces::file(draft, 0, file);
    } else if shape.action == action::EXEC && result == 0 {
        let memory = read(current_task(), offset!(task_mm));
        pieces::file(draft, 0, memory.and_then(|mm| read(mm, offset!(mm_program))).unwrap_or(0));
    } else {
        for index in 0..2 {
            if shape.paths[index] != NONE {
                let folder = match shape.folders[index] {
                    NONE => pieces::AT_FDCWD,
                    folder => argument(draft, folder) as i32,
                };
                pieces::path(draft, 2 * index, folder, argument(draft, shape.paths[index]));
            }
        }
    }
}

/// Adds what a call's descriptor refers to. True if the call is worth an event however quick it was.
#[inline(always)]
fn through_descriptor(draft: &mut Draft, shape: &Shape) -> bool {
    let fd = argument(draft, shape.fd) as i32;
    if fd < 0 {
        return false;
    }
    let (file, result) = (file_of(fd).unwrap_or(0), draft.call.result);
    draft.call.head.fd = fd;
    describe(&mut draft.call, file);
    let [_, second, third, fourth, ..] = draft.call.arguments;
    match (draft.call.mode & S_IFMT, shape.action) {
        (0 | S_IFIFO, _) => false,
        (S_IFSOCK, action::CONNECT) => {
            let _ = CONNECTED.insert([draft.call.head.pid, fd as u32], 1, 0);
            pieces::bytes(draft, 0, second, u64::from(third as u32).min(128));
            true
        }
        // The outcome of a connection that was begun without blocking. It goes in the spare argument.
        (S_IFSOCK, action::GET_OPTION) => {
            draft.call.arguments[6] = read_user::<u32>(fourth).unwrap_or(0).into();
            result == 0 && second as u32 == SOL_SOCKET && third as u32 == SO_ERROR
        }
        (S_IFSOCK, action::TRANSFER)
            if result > 0 && matches!(draft.call.socket.family, AF_INET | AF_INET6) =>
        {
            dns(draft, shape.payload) || draft.call.socket.kind == SOCK_STREAM
        }
        (S_IFSOCK, _) => false,
        (format, _) => {
            pieces::file(draft, 0, file);
            if shape.to_fd != NONE {
                let to = file_of(argument(draft, shape.to_fd) as i32).unwrap_or(0);
                pieces::file(draft, 2, to);
            }
            format == S_IFREG && shape.action == action::TRANSFER && result >= 0
        }
    }
}

/// Leaves at 0 what cannot be read, as when the descriptor is not open.
#[inline(never)]
fn describe(call: &mut Call, file: u64) {
    let mut fill = || -> Result {
        let inode = read(file, offset!(file_inode))?;
        call.mode = read(inode, offset!(inode_mode))?;
        if call.mode & S_IFMT != S_IFSOCK {
            return Ok(());
        }
        call.inode = read(inode, offset!(inode_number))?;
        let socket = read(file, offset!(file_private))?;
        let sock = read(socket, offset!(socket_sock))?;
        call.socket.kind = read(socket, offset!(socket_type))?;
        call.socket.family = read(sock, offset!(sock_family))?;
        call.socket.state = read::<u8>(sock, offset!(sock_state))?.into();
        match call.socket.family {
            AF_INET => call.socket.remote[..4]
                .copy_from_slice(&read::<[u8; 4]>(sock, offset!(sock_remote))?),
            AF_INET6 => call.socket.remote = read(sock, offset!(sock_remote6))?,
            _ => return Ok(()),
        }
        call.socket.port = u16::from_be(read(sock, offset!(sock_remote_port))?);
        Ok(())
    };
    if file != 0 {
        let _ = fill();
    }
}

/// Adds the messages of a call whose peer is a name server. glibc sends two questions in one call.
#[inline(always)]
fn dns(draft: &mut Draft, layout: u8) -> bool {
    let ([_, data, _, _, fifth, ..], moved) = (draft.call.arguments, draft.call.result as u64);
    let address = match layout {
        payload::NEVER => return false,
        payload::BUFFER => 0,
        payload::ADDRESSED => fifth,
        _ => read_user(data).unwrap_or(0),
    };
    if draft.call.socket.port == 0 && address != 0 {
        let Ok([family, port]) = read_user::<[u16; 2]>(address) else { return false };
        if u16::from_be(port) != DNS_PORT {
            return false;
        }
        pieces::bytes(draft, 0, address, if family == AF_INET { 8 } else { 24 });
    } else if draft.call.socket.port != DNS_PORT {
        return false;
    }
    let buffer = |message| read_user(message + MESSAGE_IOVECS).and_then(read_user::<[u64; 2]>);
    let length = |message| read_user::<u32>(message + MESSAGE_LENGTH).map_or(0, u64::from);
    let mut add = |piece, message, moved: u64| {
        if let Ok([start, room]) = buffer(message) {
            pieces::bytes(draft, piece, start, moved.min(room));
        }
    };
    match layout {
        payload::MESSAGE => add(1, data, moved),
        payload::MESSAGES => {
            add(1, data, length(data));
            if moved > 1 {
                add(2, data + MESSAGE_SIZE, length(data + MESSAGE_SIZE));
            }
        }
        _ => pieces::bytes(draft, 1, data, moved),
    }
    true
}
