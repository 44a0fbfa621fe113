//! How a server is started or reached, why that fails, and who stops it. Userspace decides which of these events
//! concern MCP.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use mcptrace_common::startup::{EXEC_FAILED, FOLDER_FAILED, SIGNAL, Signal};

use crate::arch::{Syscall, call};
use crate::events::{self, report};
use crate::kernel::{Result, current_task, offset, read};
use crate::launch::{launch_failed, program_missed, send_standard};
use crate::{connect, process, search, stderr};

const ENOENT: i64 = -2;

/// Looks at a system call that has returned.
#[inline(always)]
pub fn observe(pid: u32, syscall: &Syscall, result: i64) {
    stderr::observe(pid, syscall, result);
    match syscall.number() {
        call::READ | call::WRITE => {}
        call::EXECVE if result == 0 => send_standard(pid),
        call::EXECVE => {
            launch_failed(pid, EXEC_FAILED, -result, syscall.argument(0), syscall.argument(1));
        }
        call::CHDIR if result < 0 => {
            launch_failed(pid, FOLDER_FAILED, -result, syscall.argument(0), 0);
        }
        // Bun searches `PATH` in the parent with this call, which today's C libraries hardly use.
        call::STAT if result == ENOENT => program_missed(pid, -result, syscall.argument(0)),
        call::CONNECT => connect::returned(pid, result),
        _ => search::observe(pid, syscall, result),
    }
}

/// The process is about to end, and still has its files.
#[inline(always)]
pub fn exiting(pid: u32) {
    stderr::exiting(pid);
    // A shell that cannot find a command exits with the pipes in place, and has never called `execve`.
    if read::<i32>(current_task(), offset!(task_exit_code)).is_ok_and(|status| status != 0) {
        send_standard(pid);
    }
}

#[raw_tracepoint(tracepoint = "signal_generate")]
pub fn signal_sent(context: RawTracePointContext) -> i32 {
    report(try_signal(context.arg(0), context.arg(1), context.arg(2)))
}

/// Tells a server that its client stopped from one that died.
#[inline(always)]
fn try_signal(number: u32, info: u64, task: u64) -> Result {
    /// `si_code` in `struct kernel_siginfo`. It is positive in a signal that the kernel raised.
    const CODE: u32 = 8;
    // SIGHUP, SIGINT, SIGQUIT, SIGKILL and SIGTERM.
    if !matches!(number, 1 | 2 | 3 | 9 | 15) {
        return Ok(());
    }
    let pid = process::visible_pid(task);
    if !process::is_target(pid) {
        return Ok(());
    }
    // In place of an address, `info` may be 0 for the current process or 1 for the kernel.
    let from_kernel = info == 1 || (info != 0 && read::<i32>(info, CODE)? > 0);
    let sender = if from_kernel { 0 } else { process::visible_pid(current_task()) };
    events::send(&Signal { head: events::head(SIGNAL, 0, pid, -1), number, sender });
    Ok(())
}
