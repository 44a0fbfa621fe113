//! Functions that take a connection, a buffer and a length: those of OpenSSL, BoringSSL and GnuTLS.
//!
//! They differ in where they leave the count of bytes that they moved.

use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;
use mcptrace_common::flag;

use super::calls::{CALLS, Call, begin, outer_key, registers, release, thread_key};
use crate::events::report;
use crate::process;

/// `count` is the index of the argument that points to the count, if the function does not return it.
#[inline(always)]
fn enter(context: &ProbeContext, direction: u16, count: Option<usize>) -> i32 {
    let Some(pid) = process::target() else { return 0 };
    let registers = registers(context.regs);
    let arguments = registers.c_arguments();
    let call = Call {
        count: count.map_or(0, |index| arguments[index]),
        repeated: (direction == flag::WRITE && CALLS.get_ptr(outer_key(pid)).is_some()).into(),
        ..Call::new(arguments[0], arguments[1], direction)
    };
    report(begin(thread_key(pid), registers, call))
}

#[uprobe]
pub fn ssl_read(context: ProbeContext) -> i32 {
    enter(&context, 0, None)
}

#[uprobe]
pub fn ssl_read_ex(context: ProbeContext) -> i32 {
    enter(&context, 0, Some(3))
}

#[uprobe]
pub fn ssl_write(context: ProbeContext) -> i32 {
    enter(&context, flag::WRITE, None)
}

#[uprobe]
pub fn ssl_write_ex(context: ProbeContext) -> i32 {
    enter(&context, flag::WRITE, Some(3))
}

#[uprobe]
pub fn ssl_write_ex2(context: ProbeContext) -> i32 {
    enter(&context, flag::WRITE, Some(4))
}

/// On a function that passes to the probed write what earlier writes left in a buffer.
#[uprobe]
pub fn ssl_flush(context: ProbeContext) -> i32 {
    let Some(pid) = process::target() else { return 0 };
    report(begin(outer_key(pid), registers(context.regs), Call::new(0, 0, 0)))
}

#[uprobe]
pub fn ssl_free(context: ProbeContext) -> i32 {
    release(registers(context.regs).c_arguments()[0]);
    0
}
