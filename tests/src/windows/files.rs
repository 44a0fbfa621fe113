//! The containers: each lays out a header and ranges of memory in a sparse file.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::kernel::{LIST_HEAD, MODULE_LIST};
use super::ram::{FRAME, frame_of};
use super::{Scene, utf16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Raw,
    /// A hypervisor's RAM file: what lies from 4 GiB up follows this many bytes.
    RawWithoutHole(u64),
    Lime,
    Elf,
    /// A crash dump whose header lists the runs.
    CrashFull,
    /// A crash dump with a bitmap, which leaves out pages that were never written.
    CrashBitmap,
    /// The same, with no page that a process maps.
    CrashKernelOnly,
    /// A crash dump as WinDbg's `.dump /f` writes it.
    CrashRanges,
}

/// Little-endian fields, each with its size.
fn pack(fields: &[(u64, usize)]) -> Vec<u8> {
    fields.iter().flat_map(|&(value, size)| value.to_le_bytes().into_iter().take(size)).collect()
}

fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

impl Scene {
    /// Writes over what the file holds, if it exists, and leaves the frames that were never used as they are.
    pub fn write(&self, format: Format, path: &Path) {
        let file = File::options().create(true).write(true).truncate(false).open(path).unwrap();
        let ranges = self.ranges(format);
        let header = match format {
            Format::Raw | Format::RawWithoutHole(_) | Format::Lime => Vec::new(),
            Format::Elf => elf_header(&ranges),
            _ => self.crash_header(format, &ranges),
        };
        file.write_all_at(&header, 0).unwrap();
        let mut offset = header.len() as u64;
        for range in &ranges {
            match format {
                Format::RawWithoutHole(low) if range.start >> 32 != 0 => {
                    offset = range.start - (1 << 32) + low
                }
                Format::Raw | Format::RawWithoutHole(_) => offset = range.start,
                Format::Lime => {
                    let header = words(&[1 << 32 | 0x4c69_4d45, range.start, range.end - 1, 0]);
                    file.write_all_at(&header, offset).unwrap();
                    offset += header.len() as u64;
                }
                _ => {}
            }
            for (address, frame) in self.ram.frames.range(range.clone()) {
                file.write_all_at(frame, offset + address - range.start).unwrap();
            }
            offset += length(range);
        }
        file.set_len(offset).unwrap();
    }

    fn ranges(&self, format: Format) -> Vec<Range<u64>> {
        let mut frames: Vec<_> = self.ram.frames.keys().copied().collect();
        match format {
            Format::CrashBitmap => {}
            Format::CrashKernelOnly => frames = self.kernel_frames(self.tasks[0].root, 4),
            _ => return self.ram.ranges.clone(),
        }
        frames.sort_unstable();
        frames.dedup();
        let runs = frames.chunk_by(|frame, next| frame + FRAME == *next);
        runs.map(|run| run[0]..run[run.len() - 1] + FRAME).collect()
    }

    /// A table of the System process, and all that it leads to.
    fn kernel_frames(&self, table: u64, depth: u32) -> Vec<u64> {
        let entries = (0..512).filter(|_| depth > 0).map(|slot| self.ram.get(table + slot * 8));
        let below = entries.filter(|&entry| entry != 0 && frame_of(entry) != table);
        below
            .flat_map(|entry| self.kernel_frames(frame_of(entry), depth - 1))
            .chain([table])
            .collect()
    }

    /// `DUMP_HEADER64`, field after field, and what follows it before the first page.
    fn crash_header(&self, format: Format, ranges: &[Range<u64>]) -> Vec<u8> {
        let pad =
            |bytes: &mut Vec<u8>, count: usize| bytes.extend(b"PAGE".iter().cycle().take(count));
        let pages = ranges.iter().map(length).sum::<u64>() / FRAME;
        let runs = |ranges: &[Range<u64>]| -> Vec<u8> {
            ranges
                .iter()
                .flat_map(|range| words(&[range.start / FRAME, length(range) / FRAME]))
                .collect()
        };
        // The root is that of whichever process was running.
        let running = if format == Format::CrashKernelOnly { 4 } else { Self::CLIENT };
        let mut bytes = b"PAGEDU64".to_vec();
        bytes.extend(pack(&[(15, 4), (self.layout.version[2].into(), 4)]));
        bytes.extend(words(&[self.task(running).root, 0, MODULE_LIST, LIST_HEAD]));
        bytes.extend(pack(&[(0x8664, 4), (1, 4), (0xe2, 4)]));
        pad(&mut bytes, 4 + 4 * 8 + 32);
        bytes.extend(words(&[0]));
        let mut descriptor = Vec::new();
        if format == Format::CrashFull {
            descriptor = [words(&[ranges.len() as u64, pages]), runs(ranges)].concat();
        }
        bytes.extend(&descriptor);
        pad(&mut bytes, 704 - descriptor.len() + 3000 + 152);

        let (kind, rest) = match format {
            Format::CrashFull => (1, Vec::new()),
            Format::CrashBitmap => (5, bitmap(b"FDMP", ranges, pages)),
            Format::CrashKernelOnly => (6, bitmap(b"SDMP", ranges, pages)),
            _ => {
                let mut rest = b"\x40\0\0\0RDMPDUMP\0\0\0\0".to_vec();
                rest.extend(words(&[0xfe0, 0x3000, ranges.len() as u64, pages]));
                rest.extend(runs(ranges));
                rest.resize(0x1000, 0xcc);
                (0xa, rest)
            }
        };
        bytes.extend(pack(&[(kind, 4)]));
        let left = 2 * FRAME as usize - bytes.len();
        pad(&mut bytes, left);
        [bytes, rest].concat()
    }
}

fn bitmap(signature: &[u8], ranges: &[Range<u64>], pages: u64) -> Vec<u8> {
    let bits = ranges.last().unwrap().end / FRAME;
    let size = (56 + bits.div_ceil(8)).next_multiple_of(FRAME);
    let mut map = vec![0_u8; size as usize - 56];
    let present = ranges.iter().flat_map(|range| range.start / FRAME..range.end / FRAME);
    // Bits past the stated count mean nothing.
    for page in present.chain(bits..bits.next_multiple_of(8)) {
        map[page as usize / 8] |= 1 << (page % 8);
    }
    [signature, b"DUMP", &words(&[0, 0, 0, 2 * FRAME + size, pages, bits]), &map].concat()
}

fn elf_header(ranges: &[Range<u64>]) -> Vec<u8> {
    let count = ranges.len() as u64;
    let mut bytes = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    bytes.extend(pack(&[(4, 2), (62, 2), (1, 4), (0, 8), (64, 8), (0, 8), (0, 4)]));
    bytes.extend(pack(&[(64, 2), (56, 2), (count, 2), (0, 6)]));
    let mut offset = 64 + 56 * count;
    for range in ranges {
        bytes.extend(words(&[1, offset, 0, range.start, length(range), length(range), 0]));
        offset += length(range);
    }
    bytes
}

/// A minidump of `C:\Tools\server.exe` with these ranges of memory, in a `Memory64List` if it is `full`.
pub fn minidump(pid: u64, full: bool, ranges: &[(u64, &[u8])]) -> Vec<u8> {
    let name = utf16(r"C:\Tools\server.exe");
    let name = [pack(&[(name.len() as u64, 4)]), name].concat();
    let (directory, misc, modules) = (32, 32 + 3 * 12, 32 + 3 * 12 + 24);
    let list = modules + 112 + name.len() as u64;
    let list_size = 16 * ranges.len() as u64 + if full { 16 } else { 4 };

    let mut bytes = b"MDMP".to_vec();
    bytes.extend(pack(&[(0xa793, 4), (3, 4), (directory, 4), (0, 4), (1_767_229_200, 4)]));
    bytes.extend(words(&[if full { 2 } else { 0 }]));
    for stream in [[15, 24, misc], [4, 112, modules], [if full { 9 } else { 5 }, list_size, list]] {
        bytes.extend(pack(&stream.map(|field| (field, 4))));
    }
    bytes.extend(pack(&[24, 3, pid, 1_767_225_600, 0, 0].map(|field| (field, 4))));
    bytes.extend(pack(&[(1, 4), (0x40_0000, 8), (0x1000, 4), (0, 8), (modules + 112, 4)]));
    bytes.resize(modules as usize + 112, 0);
    bytes.extend(name);

    let (count, mut offset) = (ranges.len() as u64, list + list_size);
    bytes.extend(if full { words(&[count, offset]) } else { pack(&[(count, 4)]) });
    for &(address, memory) in ranges {
        let size = memory.len() as u64;
        bytes.extend(words(&[address, if full { size } else { size | offset << 32 }]));
        offset += size;
    }
    bytes.extend(ranges.iter().flat_map(|(_, memory)| *memory));
    bytes
}
