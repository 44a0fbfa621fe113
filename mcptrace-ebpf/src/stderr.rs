//! Copies what a process writes to its standard error, at a bounded rate.
//!
//! Once a process has used up its budget for a period, its writes go round a small buffer, its tail. The tail is sent
//! when the next period begins and when the process exits, so the last lines before a crash are never the ones dropped.

use core::ffi::c_void;
use core::mem::offset_of;

use aya_ebpf::bindings::{BPF_NOEXIST, BPF_RB_AVAIL_DATA, BPF_RB_RING_SIZE};
use aya_ebpf::helpers::generated::{bpf_loop, bpf_probe_read_user};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuArray};
use mcptrace_common::counter;
use mcptrace_common::stderr::{
    BUDGET, DUPLICATE_SLOTS, Duplicate, MAX_TEXT, MIN_COST, PERIOD, TAIL, TAIL_SIZE, TEXT, Tail,
    Text,
};

use crate::arch::{Syscall, call};
use crate::copy::MESSAGE_IOVECS;
use crate::events::{self, EVENTS, count, lazily, report};
use crate::kernel::{Failed, Result, fetch_add, file_of, loaded, offset, read, read_user, setting};
use crate::launch::file_id;

const STDERR: i32 = 2;
const F_DUPFD: u32 = 0;
const F_DUPFD_CLOEXEC: u32 = 1030;
/// The kernel's limit on the buffers of one call.
const MAX_IOVECS: u32 = 1024;

#[repr(C)]
#[derive(Clone, Copy)]
struct Budget {
    period_began: u64,
    spent: u64,
    /// Bytes that could be neither sent nor kept, and that no event has mentioned yet.
    skipped: u64,
}

#[map]
static BUDGETS: LruHashMap<u32, Budget> = LruHashMap::with_max_entries(8192, 0);

#[map]
static TAILS: HashMap<u32, Tail> = HashMap::with_max_entries(128, 0);

/// What a new entry of [`TAILS`] is copied from, since it does not fit on the stack.
#[map]
static EMPTY_TAIL: Array<Tail> = Array::with_max_entries(1, 0);

/// A shell's `echo >&2`, and Node on a terminal, write to a duplicate of descriptor 2. Every write consults this, so
/// it is an array, which is read with no call.
#[map]
static DUPLICATES: Array<Duplicate> = Array::with_max_entries(DUPLICATE_SLOTS, 0);

/// One call's progress. It is kept here and not on the stack, where old verifiers would follow each round of the loop.
#[repr(C)]
struct Draft {
    /// The first buffer, or 0 where the buffers are listed at `iovec`.
    buffer: u64,
    iovec: u64,
    remaining: u64,
    /// A length on its way to a helper. Reading it back keeps its bound where the verifier needs to see it.
    length: u64,
    event: Text,
    text: [u8; MAX_TEXT],
}

#[map]
static STDERR_DRAFT: PerCpuArray<Draft> = PerCpuArray::with_max_entries(1, 0);

/// Looks at a system call that has returned.
#[inline(always)]
pub fn observe(pid: u32, syscall: &Syscall, result: i64) {
    if setting!(stderr) == 0 || result <= 0 {
        return;
    }
    match syscall.number() {
        call::WRITE | call::WRITEV | call::PWRITEV2 | call::SENDTO | call::SENDMSG => {
            let fd = syscall.argument(0) as i32;
            let duplicate = DUPLICATES.get(pid % DUPLICATE_SLOTS);
            if fd == STDERR || duplicate.is_some_and(|known| known.fd == fd && known.pid == pid) {
                written(pid, fd, result as u64);
            }
        }
        call::DUP | call::DUP2 | call::DUP3 => {
            duplicated(pid, syscall.argument(0) as i32, result as i32);
        }
        call::FCNTL if matches!(syscall.argument(1) as u32, F_DUPFD | F_DUPFD_CLOEXEC) => {
            duplicated(pid, syscall.argument(0) as i32, result as i32);
        }
        _ => {}
    }
}

#[inline(always)]
fn duplicated(pid: u32, old: i32, new: i32) {
    // After `2>&1` the two descriptors are one file too, but what is written to 1 is still the process's output.
    let fd = match (old, new) {
        (STDERR, _) => new,
        (3.., STDERR) => old,
        _ => return,
    };
    if let Some(slot) = DUPLICATES.get_ptr_mut(pid % DUPLICATE_SLOTS) {
        // SAFETY: array entries live as long as the map, and a wrong value is caught by the check in `try_written`.
        unsafe { *slot = Duplicate { pid, fd } };
    }
}

#[inline(never)]
fn written(pid: u32, fd: i32, length: u64) {
    report(try_written(pid, fd, length));
}

#[inline(always)]
fn try_written(pid: u32, fd: i32, length: u64) -> Result {
    let file = file_of(STDERR)?;
    if file == 0 || (fd != STDERR && file_of(fd)? != file) {
        // The duplicate has been closed, and its number is another file's now.
        duplicated(pid, STDERR, -1);
        return Ok(());
    }
    let (draft, syscall) = (draft()?, Syscall::current());
    let data = syscall.argument(1);
    (draft.buffer, draft.iovec) = match syscall.number() {
        call::WRITE | call::SENDTO => (data, 0),
        call::SENDMSG => (0, read_user(data + MESSAGE_IOVECS)?),
        _ => (0, data),
    };
    draft.remaining = length;
    draft.event.head = events::head(TEXT, 0, pid, fd);
    draft.event.file = file_id(read(file, offset!(file_inode))?)?;
    renew_budget(pid, draft.event.head.time)?;
    let mut context = 0u64;
    // SAFETY: the callback has the signature that the helper calls, and ignores its context.
    unsafe { bpf_loop(MAX_IOVECS, step as *mut c_void, (&raw mut context).cast(), 0) };
    Ok(())
}

#[inline(always)]
fn draft() -> Result<&'static mut Draft> {
    // SAFETY: the entry is this processor's, and one program uses it.
    STDERR_DRAFT.get_ptr_mut(0).map(|draft| unsafe { &mut *draft }).ok_or(Failed)
}

#[inline(always)]
fn budget(pid: u32) -> Option<&'static mut Budget> {
    // SAFETY: the entries are preallocated, so the memory outlives the probe.
    BUDGETS.get_ptr_mut(pid).map(|budget| unsafe { &mut *budget })
}

#[inline(always)]
fn tail(pid: u32) -> Option<&'static mut Tail> {
    // SAFETY: as in `budget`.
    TAILS.get_ptr_mut(pid).map(|tail| unsafe { &mut *tail })
}

#[inline(always)]
fn renew_budget(pid: u32, now: u64) -> Result {
    let Some(budget) = budget(pid) else {
        let fresh = Budget { period_began: now, spent: 0, skipped: 0 };
        return BUDGETS.insert(pid, fresh, 0).map_err(|_| Failed);
    };
    if now > budget.period_began + PERIOD && !is_ring_crowded() && send_tail(pid) {
        (budget.period_began, budget.spent) = (now, 0);
    }
    Ok(())
}

/// Logs must never take the room that messages need.
#[inline(always)]
fn is_ring_crowded() -> bool {
    EVENTS.query(BPF_RB_AVAIL_DATA.into()) > EVENTS.query(BPF_RB_RING_SIZE.into()) / 2
}

extern "C" fn step(_round: u64, _context: *mut c_void) -> i64 {
    match draft().and_then(next_buffer) {
        Ok(is_done) => is_done.into(),
        Err(Failed) => {
            count(counter::ERRORS, 1);
            1
        }
    }
}

/// Sends as much of the call's next buffer as the budget allows, and puts the rest in the tail. True after the last.
#[inline(always)]
fn next_buffer(draft: &mut Draft) -> Result<bool> {
    let [start, room] = match draft.buffer {
        0 => read_user(draft.iovec)?,
        buffer => [buffer, draft.remaining],
    };
    let (length, pid) = (room.min(draft.remaining), draft.event.head.pid);
    draft.iovec += 16;
    draft.remaining -= length;
    let budget = budget(pid).ok_or(Failed)?;
    let mut sent = 0;
    if length > 0 && budget.spent < BUDGET && tail(pid).is_none() && !is_ring_crowded() {
        sent = send(draft, budget, start, length.min(MAX_TEXT as u64 - 1));
    }
    if sent < length && keep(draft, start + sent, length - sent).is_err() {
        fetch_add(&mut budget.skipped, length - sent);
    }
    Ok(draft.remaining == 0)
}

/// Returns how many bytes it sent: all or none.
#[inline(always)]
fn send(draft: &mut Draft, budget: &mut Budget, start: u64, length: u64) -> u64 {
    (draft.length, draft.event.skipped) = (length, budget.skipped);
    let length = loaded(&draft.length) as usize & (MAX_TEXT - 1);
    let first = (&raw const *draft).cast::<u8>().wrapping_add(offset_of!(Draft, event));
    // SAFETY: the text follows the event with no padding, and is longer than the mask.
    let is_sent = unsafe {
        let event = core::slice::from_raw_parts(first, size_of::<Text>() + length);
        bpf_probe_read_user(draft.text.as_mut_ptr().cast(), length as u32, start as _) == 0
            && EVENTS.output::<[u8]>(event, lazily(event.len() as u64)).is_ok()
    };
    if !is_sent {
        return 0;
    }
    budget.skipped = 0;
    fetch_add(&mut budget.spent, draft.length.max(MIN_COST));
    draft.length
}

/// Adds bytes to the process's tail.
#[inline(always)]
fn keep(draft: &mut Draft, start: u64, length: u64) -> Result {
    const SIZE: u64 = TAIL_SIZE as u64;
    let head = &draft.event.head;
    if tail(head.pid).is_none() {
        // If another thread makes the entry first, its bytes must stand.
        let _ = TAILS.insert(head.pid, EMPTY_TAIL.get(0).ok_or(Failed)?, BPF_NOEXIST.into());
    }
    let tail = tail(head.pid).ok_or(Failed)?;
    (tail.head.kind, tail.head.pid, tail.head.time) = (TAIL, head.pid, head.time);
    tail.file = draft.event.file;
    if tail.began == 0 {
        tail.began = head.time;
    }
    let kept = length.min(SIZE);
    let at = (fetch_add(&mut tail.written, length) + length - kept) & (SIZE - 1);
    let (start, before_wrap) = (start + length - kept, kept.min(SIZE - at));
    let text = (&raw mut *tail).cast::<u8>().wrapping_add(offset_of!(Tail, text));
    for (to, from, length) in [(at, 0, before_wrap), (0, before_wrap, kept - before_wrap)] {
        draft.length = length;
        let length = loaded(&draft.length).min(SIZE) as u32;
        // SAFETY: `to` is within the text, and as much again follows the text.
        if unsafe { bpf_probe_read_user(text.add(to as usize).cast(), length, (start + from) as _) }
            != 0
        {
            count(counter::ERRORS, 1);
        }
    }
    Ok(())
}

/// Sends and removes a process's tail. False if it has one that did not fit in the ring.
#[inline(always)]
fn send_tail(pid: u32) -> bool {
    let Some(tail) = tail(pid) else { return true };
    // SAFETY: the slice is the start of the tail, which is made of integers.
    let event = unsafe {
        core::slice::from_raw_parts((&raw const *tail).cast::<u8>(), offset_of!(Tail, spare))
    };
    let is_sent = EVENTS.output::<[u8]>(event, lazily(event.len() as u64)).is_ok();
    if is_sent {
        let _ = TAILS.remove(pid);
    }
    is_sent
}

/// The process is about to end.
#[inline(always)]
pub fn exiting(pid: u32) {
    if setting!(stderr) == 0 {
        return;
    }
    if !send_tail(pid) {
        count(counter::LOST_EVENTS, 1);
        let _ = TAILS.remove(pid);
    }
    let _ = BUDGETS.remove(pid);
}
