//! A kernel's memory, read by the names of its symbols and members.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use super::placement::Placement;
use crate::btf::Btf;
use crate::dump::memory::{Mapping, Memory, PAGE, Piece, Space};
use crate::dump::paging::{PageTables, Virtual};
use crate::evidence::Time;

/// All the symbols that are ever looked up.
pub const SYMBOLS: &[&str] = &[
    "_stext",
    "init_uts_ns",
    "__start_BTF",
    "__stop_BTF",
    "init_task",
    "max_pfn",
    "vmemmap_base",
    "sysctl_bootid",
    "shadow_timekeeper",
    "tk_core",
    "timekeeper_data",
];
pub type SymbolTable = HashMap<&'static str, u64>;

/// Where the array of `struct page` is in a kernel that does not randomise it.
const FIXED_VMEMMAP: u64 = 0xffff_ea00_0000_0000;

/// The layouts of structures.
pub trait Types {
    /// The offset of a member, named as `task_struct.pid`.
    fn offset(&self, path: &str) -> Option<u64>;
    fn size(&self, name: &str) -> Option<u64>;
}

impl Types for Btf<'_> {
    fn offset(&self, path: &str) -> Option<u64> {
        Btf::offset(self, path).ok()
    }

    fn size(&self, name: &str) -> Option<u64> {
        Btf::size(self, name).ok()
    }
}

#[derive(Clone, Copy)]
pub struct Clock {
    /// The last tick.
    pub now: Time,
    pub boot: Time,
}

pub struct Kernel<'a> {
    view: Virtual<'a>,
    pub placement: &'a Placement,
    symbols: &'a SymbolTable,
    pub types: &'a dyn Types,
    offsets: RefCell<HashMap<&'static str, Option<u64>>>,
    /// Recent translations. Most of the kernel is in large pages, so a few serve for nearly all reads.
    recent: [Cell<Option<Mapping>>; 256],
}

impl Space for Kernel<'_> {
    fn memory(&self) -> &Memory {
        self.view.memory
    }

    fn locate(&self, address: u64) -> Option<Piece> {
        let (Virtual { memory, tables }, slot) =
            (self.view, &self.recent[(address >> 21) as usize % 256]);
        slot.get().and_then(|mapping| mapping.locate(memory, address)).or_else(|| {
            slot.set(tables.translate(memory, address));
            slot.get()?.locate(memory, address)
        })
    }
}

impl<'a> Kernel<'a> {
    pub fn new(
        view: Virtual<'a>,
        placement: &'a Placement,
        symbols: &'a SymbolTable,
        types: &'a dyn Types,
    ) -> Self {
        let recent = std::array::from_fn(|_| Cell::new(None));
        Self { view, placement, symbols, types, offsets: RefCell::default(), recent }
    }

    pub fn tables(&self) -> PageTables {
        self.view.tables
    }

    pub fn symbol(&self, name: &str) -> Option<u64> {
        self.symbols.get(name).copied()
    }

    pub fn offset(&self, path: &'static str) -> Option<u64> {
        *self.offsets.borrow_mut().entry(path).or_insert_with(|| self.types.offset(path))
    }

    /// The address of a member of the structure at `base`.
    pub fn member(&self, base: u64, path: &'static str) -> Option<u64> {
        base.checked_add(self.offset(path)?)
    }

    pub fn long(&self, base: u64, path: &'static str) -> Option<u64> {
        self.u64(self.member(base, path)?)
    }

    pub fn int(&self, base: u64, path: &'static str) -> Option<u32> {
        self.u32(self.member(base, path)?)
    }

    /// Follows a chain of pointers, none of which may be null.
    pub fn follow(&self, base: u64, paths: &[&'static str]) -> Option<u64> {
        paths.iter().try_fold(base, |base, path| self.long(base, path).filter(|&next| next != 0))
    }

    /// The address of the array of `struct page`, and the size of one.
    fn page_array(&self) -> Option<(u64, u64)> {
        let base = self.symbol("vmemmap_base").map_or(Some(FIXED_VMEMMAP), |at| self.u64(at))?;
        Some((base, self.types.size("page")?))
    }

    /// The physical address that a `struct page` stands for.
    pub fn page_address(&self, page: u64) -> Option<u64> {
        let (base, size) = self.page_array()?;
        let address = page.checked_sub(base)?.checked_div(size)?.checked_mul(PAGE)?;
        self.memory().locate(address).map(|_| address)
    }

    /// A test of whether the page at a physical address is free: nothing refers to it, and it is no part of a larger
    /// page or of a slab.
    pub fn free_pages(&self) -> Option<Box<dyn Fn(u64) -> bool + Send>> {
        let (base, size) = self.page_array()?;
        let [references, head, kind] = ["page._refcount", "page.compound_head", "page._mapcount"]
            .map(|path| self.offset(path));
        let members = [references?, head?, kind?];
        let buddy = self.placement.number("PAGE_BUDDY_MAPCOUNT_VALUE").map(|value| value as u32);
        let (memory, tables) = (self.memory().clone(), self.tables());
        // Neighbouring finds ask about the same page.
        let last = Cell::new((u64::MAX, false));
        Some(Box::new(move |address| {
            if last.get().0 != address / PAGE {
                let (view, page) = (
                    Virtual { memory: &memory, tables },
                    base.wrapping_add((address / PAGE).wrapping_mul(size)),
                );
                let [references, head, kind] =
                    members.map(|offset| view.u32(page.wrapping_add(offset)));
                let is_plain = kind == Some(u32::MAX) || kind == buddy;
                last.set((
                    address / PAGE,
                    references == Some(0) && head.is_some_and(|head| head & 1 == 0) && is_plain,
                ));
            }
            last.get().1
        }))
    }

    /// The kernel makes its boot id when that is first read, so it may have none.
    pub fn boot_id(&self) -> Option<String> {
        let id = self.bytes(self.symbol("sysctl_bootid")?, 16).filter(|id| id[8] != 0)?;
        Some([0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&id[part])).join("-"))
    }

    pub fn clock(&self) -> Option<Clock> {
        // Since 6.13 the timekeeper is inside a structure that has a name.
        let keeper = self.symbol("shadow_timekeeper").or_else(|| {
            self.member(
                self.symbol("tk_core").or(self.symbol("timekeeper_data"))?,
                "tk_data.timekeeper",
            )
        })?;
        let read = |path| self.long(keeper, path).map(u64::cast_signed);
        let shift = self.int(keeper, "timekeeper.tkr_mono.shift")?;
        let nanoseconds = read("timekeeper.tkr_mono.xtime_nsec")?.checked_shr(shift)?;
        Some(Clock {
            now: Time(
                read("timekeeper.xtime_sec")?
                    .checked_mul(1_000_000_000)?
                    .checked_add(nanoseconds)?,
            ),
            boot: Time(read("timekeeper.offs_real")?.checked_sub(read("timekeeper.offs_boot")?)?),
        })
    }
}
