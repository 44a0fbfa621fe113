//! x86-64 page tables, of four or five levels, with 2 MiB and 1 GiB pages.

use std::collections::HashSet;
use std::ops::ControlFlow;

use super::memory::{Mapping, Memory, PAGE, Piece, Space};

/// The bits of an entry that hold a physical address.
pub const ADDRESS_BITS: u64 = 0x000f_ffff_ffff_f000;
const LARGE: u64 = 1 << 7;

/// What an operating system means by an entry whose present bit is clear.
pub enum Absent {
    /// The page is in memory all the same. This is the entry as it would be if present.
    Resident(u64),
    /// Its contents are in swap, a page file or a compressed store.
    PagedOut,
    Unmapped,
}

#[derive(Clone, Copy)]
pub struct PageTables {
    /// The physical address of the top table.
    pub root: u64,
    pub levels: u8,
    /// [`ADDRESS_BITS`], less any bit that marks encrypted memory.
    pub address_bits: u64,
    /// Decodes an entry that is neither present nor zero. Level 1 is the lowest.
    pub absent: fn(entry: u64, level: u8) -> Absent,
}

enum Entry {
    Table(u64),
    Page(u64),
    PagedOut,
    Unmapped,
    /// One that the processor would refuse.
    Invalid,
}

/// What a walk meets.
pub enum Step {
    Mapped(Mapping),
    /// This many bytes are paged out.
    PagedOut(u64),
    /// A table is about to be read. Break here to bound the walk.
    Table,
    /// A table is not in the image, has an invalid entry, or is used twice, as in a cycle.
    BadTable,
}

/// The bytes that one entry of this level spans.
fn span(level: u8) -> u64 {
    PAGE << (9 * (level - 1))
}

impl PageTables {
    fn decode(&self, entry: u64, level: u8) -> Entry {
        let entry = match entry {
            0 => return Entry::Unmapped,
            _ if entry & 1 == 1 => entry,
            _ => match (self.absent)(entry, level) {
                Absent::Resident(entry) => entry,
                Absent::PagedOut => return Entry::PagedOut,
                Absent::Unmapped => return Entry::Unmapped,
            },
        };
        let address = entry & self.address_bits;
        match (level, entry & LARGE != 0) {
            (1, _) | (2 | 3, true) => Entry::Page(address & !(span(level) - 1)),
            (_, true) => Entry::Invalid,
            (_, false) => Entry::Table(address),
        }
    }

    /// The page that holds a virtual address.
    pub fn translate(&self, memory: &Memory, address: u64) -> Option<Mapping> {
        let unused = 64 - (12 + 9 * u32::from(self.levels));
        ((address << unused).cast_signed() >> unused == address.cast_signed()).then_some(())?;
        let mut table = self.root;
        for level in (1..=self.levels).rev() {
            let length = span(level);
            match self.decode(memory.u64(table.checked_add(address / length % 512 * 8)?)?, level) {
                Entry::Table(next) => table = next,
                Entry::Page(backing) => {
                    return Some(Mapping { address: address & !(length - 1), length, backing });
                }
                Entry::PagedOut | Entry::Unmapped | Entry::Invalid => break,
            }
        }
        None
    }

    /// Visits the lower, user half of the address space in order.
    pub fn walk<B>(
        &self,
        memory: &Memory,
        visit: &mut dyn FnMut(Step) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        Walk { tables: self, memory, seen: HashSet::new(), visit }.table(self.root, self.levels, 0)
    }
}

struct Walk<'a, B> {
    tables: &'a PageTables,
    memory: &'a Memory,
    seen: HashSet<u64>,
    visit: &'a mut dyn FnMut(Step) -> ControlFlow<B>,
}

impl<B> Walk<'_, B> {
    fn table(&mut self, table: u64, level: u8, base: u64) -> ControlFlow<B> {
        (self.visit)(Step::Table)?;
        let size = if level == self.tables.levels { PAGE / 2 } else { PAGE } as usize;
        let bytes = self.seen.insert(table).then(|| self.memory.bytes(table, size));
        let Some(bytes) = bytes.flatten() else { return (self.visit)(Step::BadTable) };
        let length = span(level);
        for (index, entry) in bytes.as_chunks().0.iter().enumerate() {
            let address = base + index as u64 * length;
            match self.tables.decode(u64::from_le_bytes(*entry), level) {
                Entry::Table(next) => self.table(next, level - 1, address)?,
                Entry::Page(backing) => {
                    (self.visit)(Step::Mapped(Mapping { address, length, backing }))?;
                }
                Entry::PagedOut => (self.visit)(Step::PagedOut(length))?,
                Entry::Invalid => (self.visit)(Step::BadTable)?,
                Entry::Unmapped => {}
            }
        }
        ControlFlow::Continue(())
    }
}

/// Physical memory as a process, or the kernel, sees it.
#[derive(Clone, Copy)]
pub struct Virtual<'a> {
    pub memory: &'a Memory,
    pub tables: PageTables,
}

impl Space for Virtual<'_> {
    fn memory(&self) -> &Memory {
        self.memory
    }

    fn locate(&self, address: u64) -> Option<Piece> {
        self.tables.translate(self.memory, address)?.locate(self.memory, address)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::cases;

    /// Eight pages with these (page, slot, entry), whose top table is page 0.
    fn machine(levels: u8, entries: &[(usize, usize, u64)]) -> (Memory, PageTables) {
        let mut bytes = vec![0; 8 * 4096];
        for &(page, slot, entry) in entries {
            bytes[4096 * page + 8 * slot..][..8].copy_from_slice(&entry.to_le_bytes());
        }
        let absent = |_, _| Absent::PagedOut;
        (Memory::flat(bytes), PageTables { root: 0, levels, address_bits: ADDRESS_BITS, absent })
    }

    #[test]
    fn translates_each_size_of_page_past_its_flags() {
        // Bit 63 forbids execution, and in a large page bit 12 is a flag too.
        let (memory, tables) = machine(
            4,
            &[
                (0, 1, 1 << 63 | 0x1067),
                (1, 0, 0x2067),
                (1, 1, 0x1_4000_10e7),
                (2, 0, 0x3067),
                (2, 3, 0x60_10e7),
                (3, 2, 1 << 63 | 0x70e7),
            ],
        );
        let page =
            |address| tables.translate(&memory, address).map(|page| (page.backing, page.length));
        assert_eq!(page(0x80_0000_2abc), Some((0x7000, 4 << 10)));
        assert_eq!(page(0x80_0061_2345), Some((0x60_0000, 2 << 20)));
        assert_eq!(page(0x80_7654_3210), Some((0x1_4000_0000, 1 << 30)));
        assert_eq!((page(0x80_0000_3000), page(0x1_0080_0000_2abc)), (None, None));
    }

    proptest! {
        #![proptest_config(cases::seeded(500))]

        #[test]
        fn a_walk_of_cyclic_tables_ends_and_agrees_with_translation(
            levels in 4u8..=5,
            entries in prop::collection::vec((0usize..8, 0usize..4, 0u64..0x9000), 0..40),
        ) {
            let (memory, tables) = machine(levels, &entries);
            let mut next = 0;
            let _ = tables.walk::<()>(&memory, &mut |step| {
                if let Step::Mapped(page) = step {
                    assert!(std::mem::replace(&mut next, page.address + page.length) <= page.address);
                    assert_eq!(tables.translate(&memory, page.address).unwrap().backing, page.backing);
                }
                ControlFlow::Continue(())
            });
        }
    }
}
