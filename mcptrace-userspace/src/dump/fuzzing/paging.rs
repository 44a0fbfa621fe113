//! Page tables: a walk ends and goes in order, and it, a translation and a read all agree with a plain model of the
//! processor.

use std::ops::ControlFlow;

use crate::dump::memory::{Memory, Space};
use crate::dump::paging::{ADDRESS_BITS, Absent, PageTables, Step, Virtual};
use crate::fuzzing::{Choices, Target};

pub const PAGING: Target =
    Target { check, seeds, words: &[b"\x67\x10\0\0\0\0\0\0|\xe7\0\0\0\0\0\0\x80"] };

const PAGES: usize = 8;

/// The levels, an address to try, and then entries, each after its page and slot.
fn seeds() -> Vec<Vec<u8>> {
    let entries = [
        (0, 0, 0x1067),
        (1, 0, 0x2067),
        (2, 0, 0x3067),
        (2, 1, 0xe7),
        (3, 0, 0x4067),
        (4, 0, 0x5067),
    ];
    let entry =
        |(page, slot, entry): (u8, u8, u64)| [&[page, slot][..], &entry.to_le_bytes()].concat();
    (0..2).map(|levels| [&[levels][..], &[0; 8], &entries.map(entry).concat()].concat()).collect()
}

fn check(input: &[u8]) -> usize {
    let mut choices = Choices(input);
    let (levels, mut addresses) = (choices.pick(&[4, 5]), vec![choices.u64()]);
    let mut ram = vec![0; PAGES * 4096];
    // The last page is data, whatever else it is.
    ram.iter_mut().rev().take(64).zip(input).for_each(|(byte, new)| *byte = *new);
    while !choices.0.is_empty() {
        let (page, slot) = (usize::from(choices.byte()), usize::from(choices.byte()));
        let at = 4096 * (page % PAGES) + 8 * (slot + 256 * (page >> 7));
        ram[at..at + 8].copy_from_slice(&choices.u64().to_le_bytes());
    }
    let memory = Memory::flat(ram.clone());
    let tables =
        PageTables { root: 0, levels, address_bits: ADDRESS_BITS, absent: |_, _| Absent::PagedOut };
    let (mut pages, mut is_sound) = (Vec::new(), true);
    let _ = tables.walk::<()>(&memory, &mut |step| {
        match step {
            Step::Mapped(page) => pages.push(page),
            Step::BadTable => is_sound = false,
            Step::Table | Step::PagedOut(_) => {}
        }
        ControlFlow::Continue(())
    });
    assert!(pages.len() <= 512 * PAGES, "no table is walked twice");
    assert!(pages.windows(2).all(|pair| pair[0].address + pair[0].length <= pair[1].address));
    for page in &pages {
        assert_eq!(model(&ram, levels, page.address), Some(page.backing));
    }
    addresses.extend(pages.iter().take(16).map(|page| page.address + page.length - 3));
    for address in addresses {
        let expected = model(&ram, levels, address);
        let page = tables.translate(&memory, address);
        assert_eq!(page.map(|page| page.backing + (address - page.address)), expected);
        if is_sound && address.cast_signed() >= 0 {
            let is_walked =
                pages.iter().any(|page| address.wrapping_sub(page.address) < page.length);
            assert_eq!(is_walked, expected.is_some(), "a walk meets every page");
        }
        // The last page of all is never read.
        if address < u64::MAX << 13 {
            let byte = |at| ram.get(model(&ram, levels, at)? as usize).copied();
            let (expected, mut bytes) = ((address..address + 6).map_while(byte), [0; 6]);
            let count = Virtual { memory: &memory, tables }.read(address, &mut bytes);
            assert_eq!(bytes[..count], expected.collect::<Vec<_>>());
        }
    }
    pages.len()
}

/// The physical address of a virtual one, by the tables of the Intel SDM, volume 3, "4-Level Paging and 5-Level
/// Paging".
fn model(ram: &[u8], levels: u8, address: u64) -> Option<u64> {
    let shifts = &[48, 39, 30, 21, 12][usize::from(5 - levels)..];
    matches!(address.cast_signed() >> (shifts[0] + 8), 0 | -1).then_some(())?;
    let mut table = 0;
    for &shift in shifts {
        let at = table + 8 * (address >> shift & 511);
        let entry = u64::from_le_bytes(*ram.get(at as usize..)?.first_chunk()?);
        (entry & 1 == 1).then_some(())?;
        table = entry << 12 >> 24 << 12;
        match (shift, entry & 0x80 != 0) {
            (12, _) | (21 | 30, true) => {
                return Some(table >> shift << shift | address & ((1 << shift) - 1));
            }
            // The bit is reserved in the levels above.
            (_, true) => return None,
            _ => {}
        }
    }
    None
}
