//! Notices a launch that the parent gives up before it makes a child.
//!
//! Go's `os/exec` searches `PATH` and checks the working folder in the parent, so no `execve` or `chdir` ever fails.
//! What shows is a failed look at a path, pipes made for the child, and then, with no fork, the child's ends closed
//! again: the reading end of one pipe and the writing end of another. A program that only probes for a tool makes no
//! pipe for its input.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use mcptrace_common::startup::{FOLDER_FAILED, SEARCH_FAILED};

use crate::arch::{Syscall, call};
use crate::kernel::read_user;
use crate::launch::launch_abandoned;

const CLONE_THREAD: u64 = 0x10000;
const SLOTS: u32 = 4096;

/// What a thread or a process has done since it last found a path or made a child.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Trail {
    /// The address of the path that was not found, or 0. Programs miss thousands of paths, so it is read only if needed.
    path: u64,
    error: i64,
    /// The descriptors of the new pipes, modulo 64, as bits.
    reading_ends: u64,
    writing_ends: u64,
    owner: u32,
    pipes: u32,
    /// Not 0 if the path was looked at after the pipes were made, which makes it the working folder.
    is_folder: u32,
    closed: u32,
}

/// The first half is by thread and the second by process: a goroutine may move to another thread midway, and other
/// goroutines may start programs at the same time. Userspace drops the second report where both see a launch.
#[map]
static TRAILS: Array<Trail> = Array::with_max_entries(2 * SLOTS, 0);

#[derive(Clone, Copy)]
#[repr(u32)]
enum Step {
    Missed,
    Piped,
    Closed,
    WentOn,
}

#[inline(always)]
pub fn observe(pid: u32, syscall: &Syscall, result: i64) {
    let (step, value) = match syscall.number() {
        call::NEWFSTATAT | call::FACCESSAT2 if result < 0 => (Step::Missed, syscall.argument(1)),
        call::PIPE2 if result == 0 => (Step::Piped, syscall.argument(0)),
        call::CLOSE => (Step::Closed, syscall.argument(0)),
        call::CLONE if syscall.argument(0) & CLONE_THREAD != 0 => return,
        call::NEWFSTATAT | call::CLONE | call::CLONE3 | call::FORK | call::VFORK => {
            (Step::WentOn, 0)
        }
        _ => return,
    };
    follow_both(pid, step, value, result);
}

#[inline(never)]
fn follow_both(pid: u32, step: Step, value: u64, result: i64) {
    let thread = bpf_get_current_pid_tgid() as u32;
    for (owner, first_slot) in [(thread, 0), (pid, SLOTS)] {
        let Some(trail) = TRAILS.get_ptr_mut(first_slot + owner % SLOTS) else { continue };
        // SAFETY: array entries live as long as the map, and a race only loses the trail.
        let trail = unsafe { &mut *trail };
        if trail.owner != owner {
            *trail = Trail { owner, ..Trail::default() };
        }
        if follow(trail, step, value, result) {
            let kind = if trail.is_folder != 0 { FOLDER_FAILED } else { SEARCH_FAILED };
            launch_abandoned(pid, kind, trail.error, trail.path);
            trail.owner = 0;
        }
    }
}

/// True when the trail is complete. Clearing the owner starts it again.
#[inline(always)]
fn follow(trail: &mut Trail, step: Step, value: u64, result: i64) -> bool {
    const READING: u32 = 1;
    const WRITING: u32 = 2;
    match step {
        Step::Missed => {
            (trail.path, trail.error) = (value, -result);
            trail.is_folder = (trail.pipes >= 2).into();
        }
        Step::Piped => {
            let [reading, writing] = read_user::<[u32; 2]>(value).unwrap_or([0; 2]);
            trail.reading_ends |= 1 << (reading % 64);
            trail.writing_ends |= 1 << (writing % 64);
            trail.pipes += 1;
        }
        Step::Closed if trail.path != 0 && trail.pipes >= 2 => {
            let is_in = |ends: u64| ends >> (value % 64) & 1 != 0;
            let end = match (is_in(trail.reading_ends), is_in(trail.writing_ends)) {
                (true, _) => READING,
                (_, true) => WRITING,
                _ => 0,
            };
            if end == 0 || trail.closed == end {
                trail.owner = 0;
                return false;
            }
            trail.closed |= end;
            return trail.closed == READING | WRITING;
        }
        Step::Closed | Step::WentOn => trail.owner = 0,
    }
    false
}
