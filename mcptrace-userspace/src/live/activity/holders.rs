//! Who is at the other end of a wait. Only the targets and their parents are searched.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;

use crate::evidence::activity::{Holder, Way};
use crate::live::event::Stream;
use crate::live::machine;
use crate::procfs;
use crate::protocol::Access;

fn holder(pid: u32) -> Option<Holder> {
    Some(Holder { pid, comm: procfs::comm(pid)? })
}

pub fn is_ancestor(ancestor: u32, pid: u32) -> bool {
    procfs::ancestors(pid).take(32).any(|pid| pid == ancestor)
}

/// The other targets, their parents, and last the process itself.
fn candidates(pid: u32, targets: &[u32]) -> impl Iterator<Item = u32> {
    let parents = targets
        .iter()
        .copied()
        .filter_map(procfs::parent)
        .filter(|parent| !targets.contains(parent));
    let others = targets.iter().copied().chain(parents);
    others.filter(move |other| *other != pid && *other != std::process::id()).chain([pid])
}

/// Who has the other end of a pipe or a Unix socket, which `pid` uses in one way.
pub fn of_pipe(pid: u32, fd: i32, way: &Way, targets: &[u32]) -> Option<Holder> {
    let far_end = match machine::descriptor(pid, fd.try_into().ok()?)? {
        Stream::Socket(inode) => Stream::Socket(unix_peer(inode.try_into().ok()?)?.into()),
        pipe => pipe,
    };
    let opposite = if *way == Way::Read { Access::Write } else { Access::Read };
    holder(candidates(pid, targets).find(|other| machine::holds(*other, far_end, opposite))?)
}

/// Who has locked the file with this inode.
pub fn of_lock(pid: u32, inode: u64, targets: &[u32]) -> Option<Holder> {
    let file = format!(":{inode} ");
    let has_lock = |other: &u32| {
        let descriptors = procfs::numbered(*other, "fdinfo").take(4096);
        let mut texts = descriptors.filter_map(|fd| procfs::text(*other, &format!("fdinfo/{fd}")));
        texts.any(|text| text.lines().any(|line| line.starts_with("lock:") && line.contains(&file)))
    };
    holder(candidates(pid, targets).find(has_lock)?)
}

/// The child that a call waits for: the one that it names, or the only one.
pub fn child(pid: u32, call: &str, arguments: &[u64; 6]) -> Option<Holder> {
    let named = arguments[usize::from(call == "waitid")] as u32;
    match procfs::children(pid).as_slice() {
        [only] => holder(*only),
        several => holder(*several.iter().find(|child| **child == named)?),
    }
}

/// Asks the kernel for the inode of one Unix socket's peer, which `/proc` does not show.
fn unix_peer(inode: u32) -> Option<u32> {
    const SOCK_DIAG_BY_FAMILY: u32 = 20;
    const UDIAG_SHOW_PEER: u32 = 4;
    /// The length and the type of the attribute `UNIX_DIAG_PEER`.
    const PEER: u32 = 8 | 2 << 16;
    let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: the call takes no pointers, and the descriptor that it gives has no other owner.
    let mut socket = unsafe {
        let fd = libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_SOCK_DIAG);
        (fd >= 0).then(|| File::from_raw_fd(fd))?
    };
    // A `struct nlmsghdr`, then a `struct unix_diag_req` for any state and no cookie.
    let header = [40, SOCK_DIAG_BY_FAMILY | (libc::NLM_F_REQUEST as u32) << 16, 0, 0];
    let request = [libc::AF_UNIX as u32, u32::MAX, inode, UDIAG_SHOW_PEER, u32::MAX, u32::MAX];
    socket.write_all(bytemuck::cast_slice(&[&header[..], &request].concat())).ok()?;
    let mut reply = [0u32; 64];
    let length = socket.read(bytemuck::cast_slice_mut(&mut reply)).ok()?;
    // The attributes follow a header and a `struct unix_diag_msg`.
    (length >= 40 && reply[1] & 0xffff == SOCK_DIAG_BY_FAMILY && reply[8] == PEER)
        .then_some(reply[9])
}
