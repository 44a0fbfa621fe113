//! Process blocks (`_EPROCESS`), and the list that joins them.

use std::collections::HashSet;

use crate::dump::memory::{Memory, Space};
use crate::dump::paging::{PageTables, Virtual};
use crate::dump::source::{c_string, number};

/// `DirectoryTableBase`, the one field that has never moved.
pub const ROOT: usize = 0x28;
const NAME_LENGTH: usize = 15;
/// A longer list is cut, and reported as broken.
const MAX_PROCESSES: usize = 1 << 13;

/// The offsets that the System process shows by itself.
#[derive(Clone, Copy)]
pub struct Core {
    pub pid: usize,
    pub name: usize,
}

impl Core {
    pub fn links(self) -> usize {
        self.pid + 8
    }

    /// Every field of interest lies before this. Before Windows 8, one came shortly after the name.
    pub fn end(self) -> usize {
        self.name + 0x80
    }
}

/// The start of a process block.
pub struct Block {
    pub pid: u32,
    pub name: String,
    bytes: Vec<u8>,
}

impl Block {
    fn read(space: &Virtual, links: u64, core: Core) -> Option<Self> {
        let mut bytes = vec![0; core.end()];
        let count = space.read(links - core.links() as u64, &mut bytes);
        let pid = u32::try_from(number(&bytes, core.pid, 8)?).ok()?;
        let name = c_string(bytes[..count].get(core.name..core.name + NAME_LENGTH)?);
        (is_process(&bytes) && pid != 0 && pid.is_multiple_of(4)).then_some(Self {
            pid,
            name,
            bytes,
        })
    }

    pub fn word(&self, offset: usize) -> u64 {
        number(&self.bytes, offset, 8).unwrap_or_default()
    }

    /// A process is signalled when it ends, and stays on the list while anything holds a handle to it.
    pub fn has_ended(&self) -> bool {
        self.word(0) >> 32 != 0
    }
}

/// Whether these bytes begin with the dispatcher header of a process. The top bit of the type is a lock.
pub fn is_process(bytes: &[u8]) -> bool {
    bytes[0] & 0x7f == 3
}

pub fn is_link(address: u64) -> bool {
    (0xffff_8000_0001_0000..0xffff_ffff_ffff_0000).contains(&address) && address.is_multiple_of(8)
}

/// Bounds the blocks that are examined, however many false lists an image holds.
#[derive(Default)]
pub struct Budget(usize);

impl Budget {
    pub fn spend(&mut self) -> bool {
        self.0 += 1;
        !self.is_spent()
    }

    pub fn is_spent(&self) -> bool {
        self.0 > 32 * MAX_PROCESSES
    }
}

pub struct Kernel {
    /// Physical memory, in the layout in which this list was read.
    pub memory: Memory,
    pub tables: PageTables,
    pub core: Core,
    /// In order of creation, so the System process first.
    pub blocks: Vec<Block>,
    /// Whether the list closes in both directions, with nothing on it but processes and its head.
    pub is_whole: bool,
}

/// Follows the list both ways from the links at `start`, so that one break loses nothing.
pub fn walk(
    memory: &Memory,
    tables: PageTables,
    start: u64,
    core: Core,
    budget: &mut Budget,
) -> Kernel {
    let space = Virtual { memory, tables };
    let (mut blocks, mut visited, mut pids) = (Vec::new(), HashSet::new(), HashSet::new());
    let mut closes = true;
    for side in [0, 8] {
        let (mut at, mut path, known) = (start, HashSet::new(), blocks.len());
        while is_link(at) && visited.len() < MAX_PROCESSES && path.insert(at) && budget.spend() {
            let block = visited.insert(at).then(|| Block::read(&space, at, core)).flatten();
            blocks.extend(block.filter(|block| pids.insert(block.pid)));
            at = space.u64(at + side).unwrap_or_default();
        }
        if side != 0 {
            blocks[known..].reverse();
        }
        closes &= at == start;
    }
    let is_whole = closes && visited.len() == blocks.len() + 1;
    Kernel { memory: memory.clone(), tables, core, blocks, is_whole }
}
