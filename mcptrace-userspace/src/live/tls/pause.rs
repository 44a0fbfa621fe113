//! Holds a process that has just started a program still, while its probes are attached.
//!
//! Agents are started by wrappers, in Node or the shell, so the program that has the TLS is not known beforehand. The
//! pause is a ptrace stop. Unlike SIGSTOP, the parent is not told of it, so a shell does not take the job for
//! suspended; and the kernel ends it when the thread that made it ends, so a killed tracer leaves nothing stopped.

use std::collections::HashSet;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::procfs;

/// The longest that a process is held. It then goes on, and a connection that it opens too early is a gap.
const LONGEST: Duration = Duration::from_secs(10);

/// The process goes on when this is dropped.
pub struct Pause {
    _resume: Sender<()>,
}

impl Pause {
    /// Also gives the thread that holds it. A process that cannot be held, such as one under a debugger, runs on.
    pub fn begin(pid: u32) -> Option<(Self, JoinHandle<()>)> {
        let (resume, resumed) = mpsc::channel();
        let hold = move || {
            let mut seen = HashSet::new();
            // A thread may start another before it has stopped.
            let threads = || procfs::numbered(pid, "task").collect::<Vec<_>>();
            while threads().into_iter().filter(|id| seen.insert(*id) && stop(*id)).count() > 0 {}
            // The stops are never waited for, so a signal that arrives meanwhile is delivered afterwards.
            let _ = resumed.recv_timeout(LONGEST);
        };
        Some((Self { _resume: resume }, thread::Builder::new().spawn(hold).ok()?))
    }
}

fn stop(thread: u32) -> bool {
    [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT].into_iter().all(|request| {
        // SAFETY: neither request reads or writes this process's memory.
        unsafe { libc::ptrace(request, thread as libc::pid_t, 0_usize, 0_usize) == 0 }
    })
}
