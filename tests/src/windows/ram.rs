//! Physical memory that hands out its frames in a shuffled order, and the page tables that are built in it.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;

pub const FRAME: u64 = 0x1000;
/// Valid, writable, accessed, dirty, and the software bit that Windows also sets.
pub const KERNEL_FLAGS: u64 = 0b1000_0110_0011;
pub const USER_FLAGS: u64 = KERNEL_FLAGS | 0b100;
pub const NO_EXECUTE: u64 = 1 << 63;
/// Kept out of the shuffle, to be one 2 MiB page.
pub const LARGE_FRAME: u64 = 0x20_0000;

pub struct Ram {
    /// The addresses at which the machine has memory.
    pub ranges: Vec<Range<u64>>,
    /// The frames that were written, by address.
    pub frames: BTreeMap<u64, Vec<u8>>,
    free: Vec<u64>,
    seed: u64,
}

impl Ram {
    /// The first MiB with its legacy hole, then `upper`, whose first range reaches at least 6 MiB.
    pub fn new(seed: u64, upper: &[Range<u64>]) -> Self {
        let frames = upper.iter().flat_map(|range| range.clone().step_by(FRAME as usize));
        let free = frames.filter(|frame| !(LARGE_FRAME..2 * LARGE_FRAME).contains(frame)).collect();
        let ranges = iter::once(FRAME..0x9f000).chain(upper.iter().cloned()).collect();
        Self { ranges, frames: BTreeMap::new(), free, seed }
    }

    /// 8 MiB.
    pub fn small(seed: u64) -> Self {
        Self::new(seed, &[0x10_0000..0x68_0000, 0x70_0000..0x80_0000])
    }

    /// SplitMix64.
    pub fn random(&mut self) -> u64 {
        self.seed = self.seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.seed ^ self.seed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// A frame that keeps whatever the file has there.
    pub fn reserve(&mut self) -> u64 {
        let index = self.random() as usize % self.free.len();
        self.free.swap_remove(index)
    }

    /// A frame of zeroes.
    pub fn allocate(&mut self) -> u64 {
        let frame = self.reserve();
        self.put(frame, 0);
        frame
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        for (at, &byte) in (address..).zip(bytes) {
            let frame = self.frames.entry(at / FRAME * FRAME);
            frame.or_insert_with(|| vec![0; FRAME as usize])[(at % FRAME) as usize] = byte;
        }
    }

    pub fn put(&mut self, address: u64, word: u64) {
        self.write(address, &word.to_le_bytes());
    }

    pub fn get(&self, address: u64) -> u64 {
        let frame = &self.frames[&(address / FRAME * FRAME)];
        u64::from_le_bytes(*frame[(address % FRAME) as usize..].first_chunk().unwrap())
    }

    /// The physical address of the entry that maps `address` with `shift` bits of offset: 12 for a PTE, 21 for a
    /// PDE. The tables above it are made as needed.
    pub fn entry(&mut self, root: u64, address: u64, shift: u32) -> u64 {
        let slot = |table: u64, shift: u32| table + (address >> shift & 0x1ff) * 8;
        let mut table = root;
        for above in [39, 30, 21].into_iter().filter(|&above| above > shift) {
            if self.get(slot(table, above)) == 0 {
                let next = self.allocate();
                self.put(slot(table, above), next | flags(address));
            }
            table = frame_of(self.get(slot(table, above)));
        }
        slot(table, shift)
    }

    pub fn map(&mut self, root: u64, address: u64, frame: u64) {
        let entry = self.entry(root, address, 12);
        self.put(entry, frame | flags(address) | NO_EXECUTE);
    }

    /// The physical address behind `address`, which gets a frame if it has none.
    pub fn touch(&mut self, root: u64, address: u64) -> u64 {
        let entry = self.entry(root, address, 12);
        if self.get(entry) == 0 {
            let frame = self.allocate();
            self.map(root, address, frame);
        }
        frame_of(self.get(entry)) + address % FRAME
    }

    /// Writes at a virtual address, and gives the physical address of the first byte.
    pub fn store(&mut self, root: u64, address: u64, bytes: &[u8]) -> u64 {
        let (head, rest) = bytes.split_at(bytes.len().min((FRAME - address % FRAME) as usize));
        let physical = self.touch(root, address);
        self.write(physical, head);
        if !rest.is_empty() {
            self.store(root, address + head.len() as u64, rest);
        }
        physical
    }
}

pub fn frame_of(entry: u64) -> u64 {
    (entry << 16 >> 28) * FRAME
}

fn flags(address: u64) -> u64 {
    if address.cast_signed() < 0 { KERNEL_FLAGS } else { USER_FLAGS }
}
