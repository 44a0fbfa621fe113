//! Go's `crypto/tls`.
//!
//! `Read` is probed at its return instructions, because a uretprobe rewrites the return address, which crashes a
//! runtime that moves stacks. `Write` is copied on entry: before it returns, other goroutines can read the reply,
//! close the connection and end the process.

use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;
use mcptrace_common::flag;

use super::calls::{CALLS, Call, plaintext, registers, release, take_call};
use crate::arch::Registers;
use crate::events::report;
use crate::kernel::{Failed, Result, read_user};
use crate::process;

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
    plaintext(pid, fd, &Call::new(connection, buffer, flag::WRITE), length)
}

#[inline(always)]
fn go_read_enter(registers: &Registers) -> Result {
    let Some(pid) = process::target() else { return Ok(()) };
    let [connection, buffer, _] = registers.go_arguments();
    let [bottom, top] = go_stack(registers)?;
    let stack = if (bottom..top).contains(&buffer) { top } else { 0 };
    let call = Call { stack, ..Call::new(connection, buffer, 0) };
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
        Some(call) if call.stack != 0 => {
            Call { buffer: call.buffer + go_stack(registers)?[1] - call.stack, ..call }
        }
        Some(call) => call,
        // The call was blocked when the probes were attached, so it has spilled its arguments.
        None => match read_user::<[u64; 3]>(registers.go_spill_area())? {
            [connection, buffer, room] if length <= room && go_descriptor(connection).is_ok() => {
                Call::new(connection, buffer, 0)
            }
            _ => return Err(Failed),
        },
    };
    plaintext(pid, go_descriptor(call.connection).unwrap_or(GO_UNKNOWN), &call, length)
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
