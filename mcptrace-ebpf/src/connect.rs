//! The outcomes of outgoing TCP connections.
//!
//! A program may learn that a connection failed from `connect`, from `getsockopt`, from a read or a write, or not at
//! all. The socket's change of state is the one place that all of these pass.

use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::RawTracePointContext;
use mcptrace_common::startup::{CONNECT, Connect};

use crate::arch::Syscall;
use crate::events::{self, now, report};
use crate::kernel::{Failed, Result, file_of, offset, read, read_user};
use crate::process;
use crate::streams::{AF_INET, AF_INET6, SOCK_STREAM};

const ESTABLISHED: u32 = 1;
const SYN_SENT: u32 = 2;
const CLOSED: u32 = 7;
const ENETUNREACH: i64 = -101;
const EHOSTUNREACH: i64 = -113;

/// For each `struct sock` that a target is connecting: the pid, and when it began.
#[map]
static CONNECTING: LruHashMap<u64, [u64; 2]> = LruHashMap::with_max_entries(4096, 0);

#[raw_tracepoint(tracepoint = "inet_sock_set_state")]
pub fn connect_state(context: RawTracePointContext) -> i32 {
    report(try_state(context.arg(0), context.arg(1), context.arg(2)))
}

#[inline(always)]
fn try_state(sock: u64, old: u32, new: u32) -> Result {
    // Only this change happens in the process itself. The later ones happen wherever the peer's answer arrives.
    if new == SYN_SENT {
        let Some(pid) = process::target() else { return Ok(()) };
        return CONNECTING.insert(sock, [pid.into(), now()], 0).map_err(|_| Failed);
    }
    if old != SYN_SENT {
        return Ok(());
    }
    // SAFETY: the value is copied at once.
    let Some(&[pid, began]) = (unsafe { CONNECTING.get(sock) }) else { return Ok(()) };
    let _ = CONNECTING.remove(sock);
    let mut event = Connect {
        head: events::head(CONNECT, 0, pid as u32, -1),
        began,
        port: u16::from_be(read(sock, offset!(sock_remote_port))?),
        ..Connect::default()
    };
    event.address = match read(sock, offset!(sock_family))? {
        AF_INET => mapped(read(sock, offset!(sock_remote))?),
        _ => read(sock, offset!(sock_remote6))?,
    };
    if new == CLOSED {
        event.error = read(sock, offset!(sock_error))?;
        events::send_urgently(&event);
    } else if new == ESTABLISHED {
        event.established = 1;
        events::send(&event);
    }
    Ok(())
}

/// Where there is no route, `connect` fails before the socket changes its state.
#[inline(always)]
pub fn returned(pid: u32, result: i64) {
    if result == ENETUNREACH || result == EHOSTUNREACH {
        unreachable(pid, -result as u32);
    }
}

#[inline(never)]
fn unreachable(pid: u32, error: u32) {
    let send = || -> Result {
        let syscall = Syscall::current();
        let (fd, address) = (syscall.argument(0) as i32, syscall.argument(1));
        // Resolvers connect datagram sockets only to rank addresses.
        let socket = read(file_of(fd)?, offset!(file_private))?;
        if read::<u16>(socket, offset!(socket_type))? != SOCK_STREAM {
            return Ok(());
        }
        let [family, port] = read_user::<[u16; 2]>(address)?;
        let address = match family {
            AF_INET => mapped(read_user(address + 4)?),
            AF_INET6 => read_user(address + 8)?,
            _ => return Ok(()),
        };
        let (head, port) = (events::head(CONNECT, 0, pid, fd), u16::from_be(port));
        let event = Connect { head, began: head.time, address, port, established: 0, error };
        events::send_urgently(&event);
        Ok(())
    };
    report(send());
}

#[inline(always)]
fn mapped([a, b, c, d]: [u8; 4]) -> [u8; 16] {
    [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a, b, c, d]
}
