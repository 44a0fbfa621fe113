//! How much each stream is worth: whether its bytes are copied, and how much of the ring they may fill.

use aya_ebpf::bindings::BPF_RB_RING_SIZE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, LruHashMap};
use mcptrace_common::{Head, StreamState, flag, policy, tls_stream};

use crate::events::EVENTS;
use crate::kernel::{read_user, setting};

/// What userspace has found streams to be. See [`policy`].
#[map]
static POLICIES: LruHashMap<u64, u32> = LruHashMap::with_max_entries(32768, 0);

/// How often userspace has changed [`POLICIES`], so that a stream looks itself up only after a change.
#[map]
static POLICY_CHANGES: Array<u32> = Array::with_max_entries(1, 0);

/// A stream that has moved fewer bytes may be a session that is just beginning.
const YOUNG: u64 = 64 << 10;

/// The stream's current policy.
#[inline(always)]
pub fn of(stream: &mut StreamState, head: &Head) -> u32 {
    let changes = POLICY_CHANGES.get(0).copied().unwrap_or(0);
    if stream.policy_changes != changes {
        refresh(stream, head, changes);
    }
    if stream.woken == 0 { stream.policy & policy::MASK } else { policy::UNKNOWN }
}

/// Not inlined: the frames of a chain of calls share 512 bytes.
#[inline(never)]
fn refresh(stream: &mut StreamState, head: &Head, changes: u32) {
    let id = match head.flags & flag::TLS {
        0 => stream.stream,
        _ => tls_stream(head.pid, stream.stream),
    };
    // SAFETY: the value is copied at once.
    let value = unsafe { POLICIES.get(id) }.copied().unwrap_or(policy::UNKNOWN);
    if value != stream.policy {
        (stream.policy, stream.skipping, stream.woken) = (value, 0, 0);
    }
    stream.policy_changes = changes;
}

/// Whether the ring has room that this stream may take. The last quarter is kept for streams that carry MCP.
#[inline(always)]
pub fn has_room(stream: &StreamState, backlog: u64) -> bool {
    if backlog < setting!(wake_level) || stream.policy & policy::MASK == policy::MCP {
        return true;
    }
    let eighths = if stream.position < YOUNG { 6 } else { 5 };
    backlog <= EVENTS.query(BPF_RB_RING_SIZE.into()) / 8 * eighths
}

/// Whether the process's bytes at this address begin as a JSON-RPC message does.
#[inline(always)]
pub fn opens_json_rpc(address: u64) -> bool {
    read_user(address).is_ok_and(|start| is_json_rpc(&start))
}

/// Whether they begin as a JSON-RPC message or an HTTP head does.
#[inline(always)]
pub fn opens_message(address: u64) -> bool {
    read_user(address).is_ok_and(|start| {
        is_json_rpc(&start) || matches!(&start, b"POST" | b"GET " | b"DELE" | b"HTTP" | b"PRI ")
    })
}

#[inline(always)]
fn is_json_rpc(start: &[u8; 4]) -> bool {
    const fn word(text: &[u8; 4]) -> u32 {
        u32::from_ne_bytes(*text)
    }
    let start = word(start);
    // Not `||`: each branch would be a path for the verifier.
    (start == word(b"{\"js"))
        | (start == word(b"{\"id"))
        | (start == word(b"{\"me"))
        | (start == word(b"{\"pa"))
        | (start == word(b"{\"re"))
        | (start == word(b"{\"er"))
        | (start == word(b"{ \"j"))
        | (start == word(b"[{\"j"))
}
