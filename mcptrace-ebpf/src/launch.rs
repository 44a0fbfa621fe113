//! Builds the events that describe a launch: a process's standard files, and the path and arguments that it failed on.

use core::ffi::c_void;
use core::mem::offset_of;

use aya_ebpf::helpers::generated::{bpf_loop, bpf_probe_read_user_str};
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use mcptrace_common::startup::{
    EXEC_FAILED, File, Launch, MAX_WORD, MAX_WORDS, PROGRAM_MISSED, STANDARD, Standard,
};
use mcptrace_common::{class, counter, pipe_stream};

use crate::events::{self, EVENTS, URGENT, count};
use crate::kernel::{Failed, Result, file_of, loaded, offset, read, read_user};
use crate::streams::{S_IFIFO, S_IFMT, S_IFSOCK};

const AF_UNIX: u16 = 1;
/// The words of one event stay below this many bytes. Masking with it shows the verifier as much.
const ROOM: usize = 8 * MAX_WORD;
/// The longest name of a program that [`program_missed`] reports.
const MAX_NAME: u32 = 64;

/// The state of the walk through the arguments is kept here, where old verifiers do not follow each round.
#[repr(C)]
struct Draft {
    /// The address of the next argument's pointer, or an offset in the path that is being searched.
    argument: u64,
    used: usize,
    event: Launch,
    words: [u8; ROOM + MAX_WORD],
}

#[map]
static LAUNCH_DRAFT: PerCpuArray<Draft> = PerCpuArray::with_max_entries(1, 0);

/// The number by which userspace knows the file with this `struct inode`.
#[inline(always)]
pub fn file_id(inode: u64) -> Result<u64> {
    let number = read(inode, offset!(inode_number))?;
    if read::<u16>(inode, offset!(inode_mode))? & S_IFMT == S_IFSOCK {
        return Ok(number);
    }
    Ok(pipe_stream(read(read(inode, offset!(inode_super))?, offset!(super_device))?, number))
}

/// Leaves at 0 what cannot be read, as when the descriptor is not open or the socket's peer has gone.
#[inline(never)]
fn describe(described: &mut File, fd: i32) {
    *described = File::default();
    let mut fill = || -> Result {
        let file = file_of(fd)?;
        let inode = read(file, offset!(file_inode))?;
        described.id = file_id(inode)?;
        match read::<u16>(inode, offset!(inode_mode))? & S_IFMT {
            S_IFIFO => described.class = class::PIPE.into(),
            S_IFSOCK => {
                let sock = read(read(file, offset!(file_private))?, offset!(socket_sock))?;
                if read::<u16>(sock, offset!(sock_family))? == AF_UNIX {
                    described.class = class::UNIX.into();
                    let peer = read(read(sock, offset!(unix_peer))?, offset!(sock_socket))?;
                    let inode = read(read(peer, offset!(socket_file))?, offset!(file_inode))?;
                    described.peer = read(inode, offset!(inode_number))?;
                }
            }
            _ => {}
        }
        Ok(())
    };
    let _ = fill();
}

#[inline(always)]
fn describe_standard(files: &mut [File; 3]) {
    let [input, output, error] = files;
    describe(input, 0);
    describe(output, 1);
    describe(error, 2);
}

#[inline(never)]
pub fn send_standard(pid: u32) {
    let mut event = Standard { head: events::head(STANDARD, 0, pid, -1), ..Standard::default() };
    describe_standard(&mut event.files);
    events::send(&event);
}

#[inline(always)]
fn draft() -> Result<&'static mut Draft> {
    // SAFETY: the entry is this processor's, and one program uses it.
    LAUNCH_DRAFT.get_ptr_mut(0).map(|draft| unsafe { &mut *draft }).ok_or(Failed)
}

/// Reports a failed call. A failed `execve` matters only if the process's input and output are piped as a server's
/// are, but some runtimes change the folder before they put the pipes in place.
#[inline(never)]
pub fn launch_failed(pid: u32, kind: u16, error: i64, path: u64, arguments: u64) {
    let Ok(draft) = draft() else { return };
    let files = &mut draft.event.standard.files;
    describe_standard(files);
    let is_piped = files[0].class != class::OTHER.into() && files[1].class != class::OTHER.into();
    if kind == EXEC_FAILED && !is_piped {
        return;
    }
    begin(draft, pid, kind, error, path);
    draft.argument = arguments;
    let mut context = 0u64;
    // SAFETY: the callback has the signature that the helper calls, and ignores its context.
    unsafe { bpf_loop(MAX_WORDS, next_argument as *mut c_void, (&raw mut context).cast(), 0) };
    send(draft);
}

/// Reports a launch that the parent gave up before it made a child.
#[inline(never)]
pub fn launch_abandoned(pid: u32, kind: u16, error: i64, path: u64) {
    let Ok(draft) = draft() else { return };
    draft.event.standard.files = Default::default();
    begin(draft, pid, kind, error, path);
    send(draft);
}

/// Reports a path that does not exist, if it is in a folder whose name ends with `bin`.
#[inline(never)]
pub fn program_missed(pid: u32, error: i64, path: u64) {
    let Ok(draft) = draft() else { return };
    draft.event.standard.files = Default::default();
    begin(draft, pid, PROGRAM_MISSED, error, path);
    draft.argument = draft.used as u64;
    let mut context = 0u64;
    // SAFETY: the callback has the signature that the helper calls, and ignores its context.
    unsafe { bpf_loop(MAX_NAME, back_to_slash as *mut c_void, (&raw mut context).cast(), 0) };
    if *b"bin/" == bytes_before(draft) {
        send(draft);
    }
}

/// The four bytes of the path that end at the offset in `draft.argument`.
#[inline(always)]
fn bytes_before(draft: &Draft) -> [u8; 4] {
    let at = loaded(&draft.argument).wrapping_sub(4) as usize & (ROOM - 1);
    // SAFETY: a whole word fits beyond any masked offset.
    unsafe { draft.words.as_ptr().add(at).cast::<[u8; 4]>().read_volatile() }
}

extern "C" fn back_to_slash(_round: u64, _context: *mut c_void) -> i64 {
    let Ok(draft) = draft() else { return 1 };
    let is_done = draft.argument <= 4 || bytes_before(draft)[3] == b'/';
    draft.argument -= u64::from(!is_done);
    is_done.into()
}

#[inline(always)]
fn begin(draft: &mut Draft, pid: u32, kind: u16, error: i64, path: u64) {
    draft.event.standard.head = events::head(kind, 0, pid, -1);
    (draft.event.error, draft.used) = (error as u64, 0);
    if !add_word(draft, path) {
        (draft.words[0], draft.used) = (0, 1);
    }
}

extern "C" fn next_argument(_round: u64, _context: *mut c_void) -> i64 {
    let Ok(draft) = draft() else { return 1 };
    let Ok(word) = read_user::<u64>(draft.argument) else { return 1 };
    draft.argument += 8;
    (word == 0 || !add_word(draft, word) || draft.used >= ROOM - MAX_WORD).into()
}

#[inline(always)]
fn add_word(draft: &mut Draft, address: u64) -> bool {
    let end = draft.words.as_mut_ptr().wrapping_add(loaded(&draft.used) & (ROOM - 1));
    // SAFETY: a whole word fits beyond any masked offset.
    let length = unsafe { bpf_probe_read_user_str(end.cast(), MAX_WORD as u32, address as _) };
    if length > 0 {
        draft.used += length as usize;
    }
    length > 0
}

/// It wakes the reader, which looks for the client's configuration while the client is still there.
#[inline(always)]
fn send(draft: &Draft) {
    let length = size_of::<Launch>() + (loaded(&draft.used) & (ROOM - 1));
    let start = (&raw const *draft).cast::<u8>().wrapping_add(offset_of!(Draft, event));
    // SAFETY: the words follow the event with no padding, and are longer than the mask.
    let event = unsafe { core::slice::from_raw_parts(start, length) };
    if EVENTS.output::<[u8]>(event, URGENT).is_err() {
        count(counter::LOST_EVENTS, 1);
    }
}
