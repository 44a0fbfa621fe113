//! Builds an activity event and the pieces that follow it: paths, addresses and DNS messages.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::{
    bpf_loop, bpf_probe_read_kernel_str, bpf_probe_read_user, bpf_probe_read_user_str,
};
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use mcptrace_common::activity::{CUT, Call, MAX_PIECE};
use mcptrace_common::counter;

use crate::events::{EVENTS, count, lazily};
use crate::kernel::{Failed, Result, current_task, file_of, loaded, offset, read, read_user};

pub const AT_FDCWD: i32 = -100;
/// Four pieces stay below this. Masking with it shows the verifier as much.
const ROOM: usize = 4 * MAX_PIECE;
/// The longest name of a component, with its NUL.
const MAX_NAME: usize = 256;
/// The most components and mounts that are followed.
const MAX_STEPS: u32 = 256;

/// `struct path`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Place {
    mount: u64,
    entry: u64,
}

/// The state of a walk is kept here and not on the stack, where old verifiers would follow each round.
#[repr(C)]
pub struct Draft {
    at: Place,
    root: Place,
    used: usize,
    /// Where the piece that is being walked must end.
    limit: usize,
    arrived: u64,
    pub call: Call,
    text: [u8; ROOM + MAX_PIECE],
}

#[map]
static DRAFT: PerCpuArray<Draft> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
fn current() -> Result<&'static mut Draft> {
    // SAFETY: the entry is this processor's, and one program uses it.
    DRAFT.get_ptr_mut(0).map(|draft| unsafe { &mut *draft }).ok_or(Failed)
}

#[inline(always)]
pub fn begin() -> Result<&'static mut Draft> {
    let draft = current()?;
    draft.used = 0;
    Ok(draft)
}

#[inline(always)]
pub fn send(draft: &Draft) {
    let length = size_of::<Call>() + (loaded(&draft.used) & (ROOM - 1));
    let start = (&raw const *draft).cast::<u8>().wrapping_add(core::mem::offset_of!(Draft, call));
    // SAFETY: the text follows the call with no padding, and is longer than the mask.
    let event = unsafe { core::slice::from_raw_parts(start, length) };
    if EVENTS.output::<[u8]>(event, lazily(length as u64)).is_err() {
        count(counter::LOST_EVENTS, 1);
    }
}

/// Where the next byte goes. [`MAX_PIECE`] bytes fit there.
#[inline(always)]
fn end(draft: &mut Draft) -> *mut c_void {
    draft.text.as_mut_ptr().wrapping_add(loaded(&draft.used) & (ROOM - 1)).cast()
}

#[inline(always)]
fn grow(draft: &mut Draft, piece: usize, length: i64) {
    if length < 0 {
        draft.call.head.flags |= CUT;
    } else {
        draft.call.lengths[piece & 3] = length as u16;
        draft.used += length as usize;
    }
}

/// Adds bytes of the process. Pieces must be added in their order.
#[inline(never)]
pub fn bytes(draft: &mut Draft, piece: usize, address: u64, length: u64) {
    let length = loaded(&length.min(MAX_PIECE as u64 - 1)) & (MAX_PIECE as u64 - 1);
    // SAFETY: see `end`.
    let status = unsafe { bpf_probe_read_user(end(draft), length as u32, address as _) };
    grow(draft, piece, if status == 0 { length as i64 } else { -1 });
}

/// Adds the path of a `struct file`.
#[inline(always)]
pub fn file(draft: &mut Draft, piece: usize, file: u64) {
    walk(draft, piece, file + u64::from(offset!(file_path)));
}

/// Adds two pieces: the folder that a path is relative to, if it is, and the path.
#[inline(never)]
pub fn path(draft: &mut Draft, piece: usize, folder: i32, name: u64) {
    if !read_user::<u8>(name).is_ok_and(|first| first == b'/') {
        let place = match folder {
            AT_FDCWD => folders() + u64::from(offset!(fs_current)),
            _ => file_of(folder).unwrap_or(0) + u64::from(offset!(file_path)),
        };
        walk(draft, piece, place);
    }
    if name != 0 {
        // SAFETY: see `end`.
        let length =
            unsafe { bpf_probe_read_user_str(end(draft), MAX_PIECE as u32 - 1, name as _) };
        grow(draft, piece + 1, length);
    }
}

/// The current thread's `struct fs_struct`.
#[inline(always)]
fn folders() -> u64 {
    read(current_task(), offset!(task_fs)).unwrap_or(0)
}

/// Adds the names from a `struct path` up to the process's root.
#[inline(never)]
fn walk(draft: &mut Draft, piece: usize, place: u64) {
    let start = draft.used;
    draft.arrived = 0;
    if let (Ok(at), Ok(root)) = (read(place, 0), read(folders(), offset!(fs_root))) {
        (draft.at, draft.root, draft.limit) = (at, root, start + MAX_PIECE - MAX_NAME - 1);
        let mut context = 0u64;
        // SAFETY: the callback has the signature that the helper calls, and ignores its context.
        unsafe { bpf_loop(MAX_STEPS, step as *mut c_void, (&raw mut context).cast(), 0) };
    }
    draft.call.lengths[piece & 3] = (loaded(&draft.used) - start) as u16;
    if loaded(&draft.arrived) == 0 {
        draft.call.head.flags |= CUT;
    }
}

extern "C" fn step(_round: u64, _context: *mut c_void) -> i64 {
    match current().and_then(climb) {
        Ok(true) => 0,
        _ => 1,
    }
}

/// Goes up by one name or one mount. False at the root.
#[inline(always)]
fn climb(draft: &mut Draft) -> Result<bool> {
    let Place { mount, entry } = draft.at;
    let parent: u64 = read(entry, offset!(dentry_parent))?;
    draft.arrived = 1;
    if entry == draft.root.entry && mount == draft.root.mount {
        return Ok(false);
    }
    if entry == read::<u64>(mount, offset!(vfsmount_root))? {
        let outer = mount - u64::from(offset!(mount_inner));
        let above: u64 = read(outer, offset!(mount_parent))?;
        draft.at.entry = read(outer, offset!(mount_point))?;
        draft.at.mount = above + u64::from(offset!(mount_inner));
        draft.arrived = (above == outer).into();
        return Ok(above != outer);
    }
    draft.arrived = 0;
    let name: u64 = read(entry, offset!(dentry_name))?;
    // SAFETY: see `end`.
    let length = unsafe { bpf_probe_read_kernel_str(end(draft), MAX_NAME as u32, name as _) };
    if length < 0 {
        return Err(Failed);
    }
    draft.used += length as usize;
    draft.at.entry = parent;
    // What is its own parent and no mount's root is in no folder: a memfd, say.
    draft.arrived = (parent == entry).into();
    Ok(parent != entry && draft.used < draft.limit)
}
