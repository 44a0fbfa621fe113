//! The names of users, from the machine's own `/etc/passwd` if the page cache holds it.

use std::collections::HashMap;

use super::kernel::Kernel;
use crate::dump::memory::{PAGE, Space};

/// Bounds the search of a folder, whose list of entries may be a cycle.
const MAX_ENTRIES: usize = 1 << 14;
const MAX_NAME: usize = 64;
/// The pages that one node of an XArray holds.
const SLOTS: u64 = 64;

/// The users of the root file system that `task` sees, by uid.
pub fn users(kernel: &Kernel, task: u64) -> Option<HashMap<u32, String>> {
    let root = kernel.follow(task, &["task_struct.fs", "fs_struct.root.dentry"])?;
    let file = child(kernel, child(kernel, root, "etc")?, "passwd")?;
    let text = contents(kernel, kernel.follow(file, &["dentry.d_inode"])?)?;
    let user = |line: &str| {
        let mut fields = line.split(':');
        let name = fields.next().filter(|name| name.len() <= MAX_NAME)?.to_owned();
        Some((fields.nth(1)?.parse().ok()?, name))
    };
    // Of two names for one uid, the first stays.
    Some(String::from_utf8_lossy(&text).lines().rev().filter_map(user).collect())
}

fn child(kernel: &Kernel, folder: u64, name: &str) -> Option<u64> {
    // The list became an hlist, under new names, in 6.8. Both kinds start with the pointer to the next.
    let (head, link) =
        [("dentry.d_children", "dentry.d_sib"), ("dentry.d_subdirs", "dentry.d_child")]
            .into_iter()
            .find_map(|(head, link)| Some((kernel.member(folder, head)?, kernel.offset(link)?)))?;
    let links = std::iter::successors(kernel.u64(head), |&at| kernel.u64(at));
    let entries =
        links.take_while(|&at| at != head).take(MAX_ENTRIES).filter_map(|at| at.checked_sub(link));
    let wanted = [name.as_bytes(), b"\0"].concat();
    entries.into_iter().find(|&entry| {
        let name = kernel
            .follow(entry, &["dentry.d_name.name"])
            .and_then(|at| kernel.bytes(at, wanted.len()));
        name.as_ref() == Some(&wanted)
    })
}

/// The cached start of a file.
fn contents(kernel: &Kernel, inode: u64) -> Option<Vec<u8>> {
    let size = kernel.long(inode, "inode.i_size")?.min(SLOTS * PAGE);
    let head = kernel.follow(inode, &["inode.i_mapping", "address_space.i_pages.xa_head"])?;
    // The head is the only page, or a node, which is tagged with 2.
    let page = |index: u64| match head & 3 {
        2 => kernel.u64(kernel.member(head - 2, "xa_node.slots")?.checked_add(8 * index)?),
        _ => (index == 0).then_some(head),
    };
    let read = |index| kernel.memory().bytes(kernel.page_address(page(index)?)?, PAGE as usize);
    let mut text: Vec<u8> = (0..size.div_ceil(PAGE)).map_while(read).flatten().collect();
    text.truncate(size as usize);
    // A line that is cut may end inside its uid.
    text.truncate(memchr::memrchr(b'\n', &text)?);
    Some(text)
}
