//! Where a kernel lies in physical and virtual memory, which KASLR changes at each boot.

use std::collections::{BTreeSet, HashMap};

use super::Symbols;
use super::kernel::Types;
use crate::dump::memory::{Memory, PAGE, Space};
use crate::dump::paging::{ADDRESS_BITS, Absent, PageTables, Virtual};
use crate::dump::source::c_string;

/// The virtual address that `phys_base` stands for.
const KERNEL_MAP: u64 = 0xffff_ffff_8000_0000;
/// The size of each name in `struct new_utsname`.
const UTS_NAME: usize = 65;
/// The distinct claims that are checked.
const MAX_CLAIMS: usize = 256;

/// A claim that a kernel is at some place.
#[derive(Clone, PartialEq)]
pub struct Placement {
    pub release: String,
    phys_base: u64,
    /// The virtual addresses of the top page table, `_stext` and `init_uts_ns`.
    pub root: u64,
    pub text: u64,
    pub uts: u64,
    five_levels: bool,
    encryption_bit: u64,
    /// The lines of VMCOREINFO.
    entries: HashMap<String, String>,
}

/// Keeps the first few distinct claims.
fn distinct(claims: impl Iterator<Item = Placement>) -> Vec<Placement> {
    let mut seen = BTreeSet::new();
    let is_new =
        |claim: &Placement| seen.insert((claim.phys_base, claim.root, claim.release.clone()));
    claims.filter(is_new).take(MAX_CLAIMS).collect()
}

impl Placement {
    /// The claims of the VMCOREINFO texts at these addresses. The kernel's own starts a page, so those come first.
    pub fn from_vmcoreinfo(memory: &Memory, addresses: &BTreeSet<u64>) -> Vec<Self> {
        let (aligned, others): (Vec<u64>, Vec<u64>) =
            addresses.iter().partition(|at| *at % PAGE == 0);
        distinct(aligned.into_iter().chain(others).filter_map(|address| {
            let mut text = [0; PAGE as usize];
            memory.read(address, &mut text);
            Self::parse(&c_string(&text))
        }))
    }

    pub fn parse(text: &str) -> Option<Self> {
        text.contains("NUMBER(phys_base)=").then_some(())?;
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        let entries = pairs.map(|(key, value)| (key.into(), value.into())).collect();
        let mut claim = Self { entries, ..Self::unknown() };
        claim.release = claim.entries.get("OSRELEASE")?.clone();
        claim.phys_base = claim.number("phys_base")?;
        claim.root = claim.symbol("init_top_pgt").or(claim.symbol("init_level4_pgt"))?;
        (claim.text, claim.uts) = (claim.symbol("_stext")?, claim.symbol("init_uts_ns")?);
        claim.five_levels = claim.number("pgtable_l5_enabled") == Some(1);
        claim.encryption_bit = claim.number("sme_mask").unwrap_or(0);
        Some(claim)
    }

    fn unknown() -> Self {
        let (release, entries) = Default::default();
        Self {
            release,
            phys_base: 0,
            root: 0,
            text: 0,
            uts: 0,
            five_levels: false,
            encryption_bit: 0,
            entries,
        }
    }

    /// For a kernel with no VMCOREINFO: the claims that the symbol file's banner is at each of these addresses.
    pub fn from_banner(memory: &Memory, addresses: &BTreeSet<u64>, symbols: &Symbols) -> Vec<Self> {
        distinct(addresses.iter().filter_map(|&address| Self::at_banner(memory, address, symbols)))
    }

    fn at_banner(memory: &Memory, address: u64, symbols: &Symbols) -> Option<Self> {
        let banner = symbols.banner()?;
        (memory.bytes(address, banner.len())? == banner).then_some(())?;
        let to_physical = address.wrapping_sub(symbols.address("linux_banner")?);
        let physical = |name| Some(symbols.address(name)?.wrapping_add(to_physical));
        // The first task is its own parent, which gives its virtual address.
        let parent =
            physical("init_task")?.wrapping_add(symbols.offset("task_struct.real_parent")?);
        let slide = memory.u64(parent)?.wrapping_sub(symbols.address("init_task")?);
        let moved = |name| Some(symbols.address(name)?.wrapping_add(slide));
        Some(Self {
            release: c_string(&banner).split(' ').nth(2)?.into(),
            phys_base: to_physical.wrapping_sub(slide).wrapping_add(KERNEL_MAP),
            root: moved("init_top_pgt").or(moved("init_level4_pgt"))?,
            text: moved("_stext")?,
            uts: moved("init_uts_ns")?,
            five_levels: physical("__pgtable_l5_enabled").and_then(|at| memory.u32(at)) == Some(1),
            ..Self::unknown()
        })
    }

    pub fn symbol(&self, name: &str) -> Option<u64> {
        u64::from_str_radix(self.entries.get(&format!("SYMBOL({name})"))?, 16).ok()
    }

    /// A signed decimal, in two's complement.
    pub fn number(&self, name: &str) -> Option<u64> {
        self.entries.get(&format!("NUMBER({name})"))?.parse().ok().map(i64::cast_unsigned)
    }

    /// The kernel's address space, if its page tables lead to its own name.
    pub fn view<'a>(&self, memory: &'a Memory) -> Option<Virtual<'a>> {
        let tables = PageTables {
            root: self.root.wrapping_sub(KERNEL_MAP).wrapping_add(self.phys_base),
            levels: if self.five_levels { 5 } else { 4 },
            address_bits: ADDRESS_BITS & !self.encryption_bit,
            absent,
        };
        let view = Virtual { memory, tables };
        // What precedes the names in `struct uts_namespace` differs between releases.
        let uts = view.bytes(self.uts, 512)?;
        let names = &uts[memchr::memmem::find(&uts, b"Linux\0")?..];
        (c_string(names.get(2 * UTS_NAME..)?) == self.release).then_some(view)
    }
}

/// What Linux keeps in an entry that is not present.
fn absent(entry: u64, level: u8) -> Absent {
    const PROT_NONE: u64 = 1 << 8;
    /// Some processors set these two bits in empty entries.
    const ACCESSED_AND_DIRTY: u64 = 0x60;
    /// Higher types mark guard pages, poison and the like.
    const SWAP_TYPES: u64 = 23;
    match entry {
        // NUMA balancing does this to ordinary pages. The address is inverted, against speculative reads.
        _ if entry & PROT_NONE != 0 => Absent::Resident(entry ^ ADDRESS_BITS),
        _ if level == 1 && entry & !ACCESSED_AND_DIRTY != 0 && entry >> 59 < SWAP_TYPES => {
            Absent::PagedOut
        }
        _ => Absent::Unmapped,
    }
}
