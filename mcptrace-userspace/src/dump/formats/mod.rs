//! Containers: the file formats that hold memory. Each is told by its content, and yields runs of bytes with addresses.

mod avml;
mod crashdump;
mod elf;
mod lime;
mod minidump;
mod unsupported;

use std::fs::File;
use std::sync::Arc;

use anyhow::{bail, ensure};

use super::memory::{Memory, Run};
use super::source::Source;
use crate::evidence::{Gap, Process, Time};

/// What the addresses of a container mean.
pub enum Addresses {
    /// They are only offsets, unless a kernel is found that makes them physical.
    Offsets,
    Physical,
    /// They are those of one process, where the container says which.
    Virtual(Option<Box<Process>>),
}

/// A container as it describes itself. Its runs may overlap, or lie beyond the end of the file.
pub struct Container {
    /// The `container` of the evidence header.
    pub name: &'static str,
    pub addresses: Addresses,
    pub runs: Vec<Run>,
    /// What the offsets of the runs refer to, and its size, where that is not the file.
    pub source: Option<(Arc<dyn Source>, u64)>,
    pub boot_id: Option<String>,
    pub time: Option<Time>,
    /// The root of the kernel's page tables, where the container records it.
    pub page_table_root: Option<u64>,
    /// What the user should know, though nothing was missed.
    pub notes: Vec<String>,
    pub gaps: Vec<Gap>,
}

impl Container {
    pub fn new(name: &'static str, addresses: Addresses, runs: Vec<Run>) -> Self {
        Self {
            name,
            addresses,
            runs,
            source: None,
            boot_id: None,
            time: None,
            page_table_root: None,
            notes: Vec::new(),
            gaps: Vec::new(),
        }
    }

    /// Turns the runs into memory that is safe to read, and records what that leaves out.
    pub fn take_memory(&mut self, file: Arc<dyn Source>, size: u64) -> anyhow::Result<Memory> {
        let (source, size) = self.source.take().unwrap_or((file, size));
        let (memory, dropped) = Memory::new(source, size, std::mem::take(&mut self.runs));
        ensure!(
            !memory.runs().is_empty(),
            "this {} image holds no memory; copy it again, or take a new one",
            self.name
        );
        for (bytes, reason, detail) in [
            (
                dropped.past_end,
                "image_truncated",
                "the file ends before the memory that it declares; copy it again",
            ),
            (
                dropped.overlapping,
                "image_damaged",
                "ranges of the image overlap; only the first of each was read",
            ),
        ] {
            if bytes > 0 {
                self.gaps.push(Gap { bytes: Some(bytes), ..Gap::new(reason, detail) });
            }
        }
        Ok(memory)
    }
}

/// Reads a container of `size` bytes, given its first page; `None` if it is not of this format.
type Format = fn(file: &Arc<File>, size: u64, head: &[u8]) -> anyhow::Result<Option<Container>>;

const FORMATS: [Format; 5] = [elf::read, lime::read, avml::read, minidump::read, crashdump::read];
/// A container with more runs than this is hostile, and a list of them would fill the heap.
const MAX_RUNS: usize = 1 << 20;

/// Reads a file as the container that it is, or else as raw bytes.
pub fn read(file: &Arc<File>, size: u64) -> anyhow::Result<Container> {
    let mut head = [0; 4096];
    let count = Source::read_at(&**file, 0, &mut head);
    let head = &head[..count];
    ensure!(!head.is_empty(), "nothing can be read from it; name a memory image or a core file");
    for format in FORMATS {
        if let Some(container) = format(file, size, head)? {
            return Ok(container);
        }
    }
    if let Some(refusal) = unsupported::refusal(head) {
        bail!(refusal);
    }
    Ok(Container::new("raw", Addresses::Offsets, vec![Run { address: 0, length: size, offset: 0 }]))
}
