//! TLS plaintext, from OpenSSL and from Go's `crypto/tls`.
//!
//! Userspace ties each connection to its socket. Go's `Read` is probed at its return instructions, because a
//! uretprobe rewrites the return address, which crashes a runtime that moves stacks. Its `Write` is copied on entry:
//! before it returns, other goroutines can read the reply, close the connection and end the process.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::{map, uprobe, uretprobe};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use mcptrace_common::{Ended, StreamKey, StreamState, flag, kind};

use crate::arch::Registers;
use crate::copy::{self, Cursor, Source};
use crate::events::{self, report};
use crate::kernel::{Failed, Result, read_user};
use crate::process;
use crate::streams::{self, STREAMS};

#[repr(C)]
#[derive(Clone, Copy)]
struct Call {
    connection: u64,
    buffer: u64,
    /// OpenSSL: where the `_ex` functions store their count. Go: the top of the stack, if the buffer is on it.
    extra: u64,
    time: u64,
}

/// The calls under way, by process and by thread or goroutine.
#[map]
static CALLS: LruHashMap<[u64; 2], Call> = LruHashMap::with_max_entries(32768, 0);

#[inline(always)]
fn registers<'a>(pointer: *mut aya_ebpf::bindings::pt_regs) -> &'a Registers {
    // SAFETY: a uprobe's context is the task's `struct pt_regs`.
    unsafe { &*pointer.cast() }
}

#[inline(always)]
fn take_call(key: [u64; 2]) -> Option<Call> {
    // SAFETY: the value is copied at once, and only this thread uses the key.
    let call = *unsafe { CALLS.get(key) }?;
    let _ = CALLS.remove(key);
    Some(call)
}

#[inline(always)]
fn plaintext(pid: u32, fd: i32, direction: u16, call: &Call, length: u64) -> Result {
    let flags = direction | flag::TLS;
    let key = StreamKey { address: call.connection, pid, flags: flags.into() };
    if streams::lookup(&key).is_none() {
        let _ = STREAMS.insert(
            key,
            StreamState { stream: call.connection, ..StreamState::default() },
            BPF_NOEXIST.into(),
        );
    }
    let stream = streams::lookup(&key).ok_or(Failed)?;
    let head = events::head(kind::DATA, flags, pid, fd);
    copy::copy(
        stream,
        &mut Cursor { head, entered: call.time, source: Source::buffer(call.buffer, length) },
    );
    Ok(())
}

#[inline(always)]
fn release(connection: u64) {
    let Some(pid) = process::target() else { return };
    let remove = |flags: u16| {
        STREAMS.remove(StreamKey { address: connection, pid, flags: flags.into() }).is_ok()
    };
    if remove(flag::TLS) | remove(flag::TLS | flag::WRITE) {
        events::send(&Ended {
            head: events::head(kind::CLOSED, flag::TLS, pid, -1),
            stream: connection,
        });
    }
}

#[inline(always)]
fn ssl_enter(registers: &Registers, extended: bool) -> Result {
    let Some(pid) = process::target() else { return Ok(()) };
    let [connection, buffer, _, count] = registers.c_arguments();
    let call =
        Call { connection, buffer, extra: if extended { count } else { 0 }, time: events::now() };
    CALLS.insert([pid.into(), bpf_get_current_pid_tgid()], call, 0).map_err(|_| Failed)
}

#[inline(always)]
fn ssl_return(registers: &Registers, direction: u16) -> Result {
    let Some(pid) = process::target() else { return Ok(()) };
    let Some(call) = take_call([pid.into(), bpf_get_current_pid_tgid()]) else { return Ok(()) };
    // The result is an `int`: the register's upper half is left over from earlier work.
    let result = registers.result() as i32;
    if result <= 0 {
        return Ok(());
    }
    let length = if call.extra == 0 { result as u64 } else { read_user(call.extra)? };
    if length == 0 { Ok(()) } else { plaintext(pid, -1, direction, &call, length) }
}

#[uprobe]
pub fn ssl_call(context: ProbeContext) -> i32 {
    report(ssl_enter(registers(context.regs), false))
}

#[uprobe]
pub fn ssl_call_ex(context: ProbeContext) -> i32 {
    report(ssl_enter(registers(context.regs), true))
}

#[uretprobe]
pub fn ssl_read_return(context: RetProbeContext) -> i32 {
    report(ssl_return(registers(context.regs), 0))
}

#[uretprobe]
pub fn ssl_write_return(context: RetProbeContext) -> i32 {
    report(ssl_return(registers(context.regs), flag::WRITE))
}

#[uprobe]
pub fn ssl_free(context: ProbeContext) -> i32 {
    release(registers(context.regs).c_arguments()[0]);
    0
}

/// A goroutine's descriptor begins with the bounds of its stack.
#[inline(always)]
fn go_stack(registers: &Registers) -> Result<[u64; 2]> {
    read_user(registers.goroutine())
}

#[inline(always)]
fn go_write_enter(registers: &Registers) -> Result {
    let Some(pid) = process::target() else { return Ok(()) };
    let [connection, buffer, length] = registers.go_arguments();
    let fd = go_descriptor(connection).unwrap_or(GO_UNKNOWN);
    if length == 0 || fd == GO_CLOSED {
        return Ok(());
    }
    let call = Call { connection, buffer, extra: 0, time: events::now() };
    plaintext(pid, fd, flag::WRITE, &call, length)
}

#[inline(always)]
fn go_read_enter(registers: &Registers) -> Result {
    let Some(pid) = process::target() else { return Ok(()) };
    let [connection, buffer, _] = registers.go_arguments();
    let [bottom, top] = go_stack(registers)?;
    let extra = if (bottom..top).contains(&buffer) { top } else { 0 };
    let call = Call { connection, buffer, extra, time: events::now() };
    CALLS.insert([pid.into(), registers.goroutine()], call, 0).map_err(|_| Failed)
}

#[inline(always)]
fn go_read_leave(registers: &Registers) -> Result {
    let Some(pid) = process::target() else { return Ok(()) };
    let call = take_call([pid.into(), registers.goroutine()]);
    let length = registers.result();
    if length == 0 {
        return Ok(());
    }
    let call = match call {
        // The runtime may have moved the stack, and the buffer with it.
        Some(call) if call.extra != 0 => {
            Call { buffer: call.buffer + go_stack(registers)?[1] - call.extra, ..call }
        }
        Some(call) => call,
        // The call was blocked when the probes were attached, so it has spilled its arguments.
        None => match read_user::<[u64; 3]>(registers.go_spill_area())? {
            [connection, buffer, room] if length <= room && go_descriptor(connection).is_ok() => {
                Call { connection, buffer, extra: 0, time: events::now() }
            }
            _ => return Err(Failed),
        },
    };
    plaintext(pid, go_descriptor(call.connection).unwrap_or(GO_UNKNOWN), 0, &call, length)
}

/// The descriptor of a connection that has been closed.
const GO_CLOSED: i32 = -1;
/// For a descriptor that cannot be read.
const GO_UNKNOWN: i32 = -2;

/// Follows `tls.Conn.conn` to `net.netFD.pfd.Sysfd`. A wrapped connection gives rubbish, so userspace checks it.
#[inline(always)]
fn go_descriptor(connection: u64) -> Result<i32> {
    let tcp_connection: u64 = read_user(connection + 8)?;
    read_user(read_user::<u64>(tcp_connection)? + 16)
}

#[uprobe]
pub fn go_read(context: ProbeContext) -> i32 {
    report(go_read_enter(registers(context.regs)))
}

#[uprobe]
pub fn go_read_return(context: ProbeContext) -> i32 {
    report(go_read_leave(registers(context.regs)))
}

#[uprobe]
pub fn go_write(context: ProbeContext) -> i32 {
    report(go_write_enter(registers(context.regs)))
}

#[uprobe]
pub fn go_close(context: ProbeContext) -> i32 {
    release(registers(context.regs).go_arguments()[0]);
    0
}
