//! Finds the System process of the running kernel, among its stale copies and all else that bears its name.

use std::collections::BTreeSet;

use super::list::{self, Budget, Core, Kernel, ROOT};
use super::tables::Roots;
use crate::dump::memory::{Memory, PAGE, Run, Space};
use crate::dump::paging::{PageTables, Virtual};
use crate::dump::source::number;

/// The 15 bytes of its `ImageFileName`.
pub const NAME: &[u8] = b"System\0\0\0\0\0\0\0\0\0";
const PID: u64 = 4;
/// The name has been at most 0x5a8 bytes into the block.
const MAX_NAME_OFFSET: u64 = 0x800;
const GIB: u64 = 1 << 30;

/// Something shaped like the System process's block.
struct Candidate {
    /// The address of its list links, in the container's terms.
    links: u64,
    root: u64,
    core: Core,
}

/// The kernel with the most processes, and first of all the one that `known_root` maps.
pub fn find(
    memory: &Memory,
    is_raw: bool,
    names: &BTreeSet<u64>,
    known_root: Option<u64>,
) -> Result<Option<Kernel>, String> {
    let mut budget = Budget::default();
    let candidates: Vec<_> =
        names.iter().flat_map(|&name| candidates(memory, name, &mut budget)).collect();
    if candidates.is_empty() {
        return Ok(None);
    }
    // A hypervisor's file of guest RAM leaves out the hole below 4 GiB, and does not say where that began.
    let holes =
        (8..16).map(|quarters| quarters * GIB / 4).filter(|&low| is_raw && low < memory.size());
    let mut best = None::<((bool, usize), Kernel)>;
    for hole in [None].into_iter().chain(holes.map(Some)) {
        let memory = hole.map_or_else(|| memory.clone(), |low| with_hole(memory, low));
        for candidate in &candidates {
            let moved = hole.filter(|&low| candidate.links >= low).map_or(0, |low| 4 * GIB - low);
            let found = check(&memory, candidate, candidate.links + moved, known_root, &mut budget);
            best = found.into_iter().chain(best).max_by_key(|(rank, _)| *rank);
        }
    }
    match best {
        Some((_, kernel)) => Ok(Some(kernel)),
        None if budget.is_spent() => Err("it holds too many false Windows System processes".into()),
        None => Err("its Windows System process has no valid page tables or process list".into()),
    }
}

/// The ways to read the bytes before a name as a process block with pid 4 and then two list links.
fn candidates(memory: &Memory, name: u64, budget: &mut Budget) -> Vec<Candidate> {
    // A pool allocation that is smaller than a page never crosses one.
    let start = name - (name % PAGE).min(MAX_NAME_OFFSET + name % 16);
    let Some(bytes) = memory.bytes(start, (name - start) as usize) else { return Vec::new() };
    let word = |at: usize| number(&bytes, at, 8).unwrap_or_default();
    let is_pid =
        |at: usize| word(at) == PID && [at + 8, at + 16].map(word).into_iter().all(list::is_link);
    let candidate = |pid: usize| {
        let mut bases = (0..pid.checked_sub(ROOT)?).step_by(16).rev();
        let base = bases
            .find(|&base| list::is_process(&bytes[base..]) && is_root_value(word(base + ROOT)))?;
        let core = Core { pid: pid - base, name: bytes.len() - base };
        Some(Candidate { links: start + pid as u64 + 8, root: word(base + ROOT), core })
    };
    let pids = (0..bytes.len()).step_by(8).filter(|&at| name.is_multiple_of(8) && is_pid(at));
    pids.take_while(|_| budget.spend()).filter_map(candidate).collect()
}

/// A physical page, with a context id in the lowest bits at most.
fn is_root_value(value: u64) -> bool {
    (PAGE..1 << 48).contains(&value) && value % PAGE < 16
}

/// Walks the candidate's list and ranks it, if a neighbour on that list points back at `links` itself. A copy of the
/// block has the same neighbours, but they point at the original.
fn check(
    memory: &Memory,
    candidate: &Candidate,
    links: u64,
    known_root: Option<u64>,
    budget: &mut Budget,
) -> Option<((bool, usize), Kernel)> {
    budget.spend().then_some(())?;
    let roots = Roots::new(memory);
    let tables = roots.checked(candidate.root)?;
    let space = Virtual { memory, tables };
    let leads_here = |tables: PageTables, address: u64| {
        let page = tables.translate(memory, address);
        page.is_some_and(|page| page.backing + (address - page.address) == links)
    };
    let back_link = |side: u64| space.u64(memory.u64(links + side)?.checked_add(8 - side)?);
    let start = [0, 8].into_iter().filter_map(back_link).find(|&at| leads_here(tables, at))?;

    let kernel = list::walk(memory, tables, start, candidate.core, budget);
    let is_known = known_root.is_some_and(|root| leads_here(roots.unchecked(root), start));
    let with_tables =
        kernel.blocks.iter().filter(|block| roots.checked(block.word(ROOT)).is_some());
    let rank = (is_known, kernel.blocks.len() + with_tables.count());
    (kernel.blocks.len() > 1).then_some((rank, kernel))
}

fn with_hole(memory: &Memory, low: u64) -> Memory {
    let size = memory.size();
    let below = Run { address: 0, length: low, offset: 0 };
    let above = Run { address: 4 * GIB, length: size - low, offset: low };
    Memory::new(memory.source.clone(), size, vec![below, above]).0
}
