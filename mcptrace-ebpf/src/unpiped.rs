//! Standard streams that are files or terminals. They are not captured, but one sample shows that they carry MCP.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated::bpf_probe_read_user;
use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use mcptrace_common::{Head, MAX_SAMPLE, Sample, counter, flag, kind};

use crate::copy::Cursor;
use crate::events::{EVENTS, count, lazily};
use crate::kernel::{Result, current_task, file_of, loaded, offset, read};
use crate::policy;
use crate::streams::S_IFMT;

const S_IFCHR: u16 = 0o020000;

/// The threads that have given their sample of reads or of writes.
#[map]
static SAMPLED: LruHashMap<[u64; 2], u8> = LruHashMap::with_max_entries(1024, 0);

/// Reports the start of a thread's first read, and first write, that looks like JSON-RPC.
#[inline(never)]
pub fn sample(cursor: &Cursor) {
    let (head, buffer, length) = (&cursor.head, cursor.source.start(), cursor.source.remaining);
    // Node opens a terminal again, so it has another descriptor.
    if !policy::opens_json_rpc(buffer) || head.fd > 1 && !is_terminal(head.fd).unwrap_or(false) {
        return;
    }
    let key = [current_task(), u64::from(head.pid) << 1 | u64::from(head.flags & flag::WRITE)];
    if SAMPLED.insert(key, 1, BPF_NOEXIST.into()).is_err() {
        return;
    }
    let wake = lazily(MAX_SAMPLE as u64);
    let Some(mut entry) = EVENTS.reserve_bytes(size_of::<Sample>() + MAX_SAMPLE, 0) else {
        return count(counter::LOST_EVENTS, 1);
    };
    let event = entry.as_mut_ptr().cast::<Sample>();
    let length = loaded(&length).min(MAX_SAMPLE as u64);
    // SAFETY: the entry is aligned, and holds a `Sample` and `MAX_SAMPLE` bytes.
    unsafe {
        event.write(Sample { head: Head { kind: kind::SAMPLE, ..*head }, length });
        let length = (&raw const (*event).length).read_volatile().min(MAX_SAMPLE as u64);
        bpf_probe_read_user(event.add(1).cast(), length as u32, buffer as _);
    }
    entry.submit(wake);
}

#[inline(always)]
fn is_terminal(fd: i32) -> Result<bool> {
    let inode = read(file_of(fd)?, offset!(file_inode))?;
    Ok(fd != 2 && read::<u16>(inode, offset!(inode_mode))? & S_IFMT == S_IFCHR)
}
