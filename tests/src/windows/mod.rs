//! Builds the memory of an imaginary Windows x64 machine, and writes it in each container.
//!
//! It shares nothing with the reader: structure offsets come from a [`Layout`], and the rest from the processor's
//! manual and Microsoft's public headers. Pages are scattered, and stale blocks and decoys lie among the real ones.

mod files;
mod kernel;
mod ram;
mod scene;

use serde_json::Value;

pub use self::files::{Format, minidump};
pub use self::kernel::Task;
pub use self::ram::Ram;
pub use self::scene::{Planted, Scene};

/// The `_EPROCESS` offsets of one build.
#[derive(Clone, Debug)]
pub struct Layout {
    /// Major, minor, build.
    pub version: [u32; 3],
    pub directory: usize,
    pub user_directory: Option<usize>,
    pub pid: usize,
    pub links: usize,
    pub parent: usize,
    pub peb: usize,
    pub name: usize,
    pub vad_root: usize,
    pub created: usize,
    pub exited: usize,
}

impl Layout {
    pub const WINDOWS_7: Self = Self {
        version: [6, 1, 7601],
        directory: 0x28,
        user_directory: None,
        pid: 0x180,
        links: 0x188,
        parent: 0x290,
        peb: 0x338,
        name: 0x2e0,
        vad_root: 0x448,
        created: 0x168,
        exited: 0x170,
    };
    pub const WINDOWS_11: Self = Self {
        version: [10, 0, 26100],
        directory: 0x28,
        user_directory: Some(0x158),
        pid: 0x1d0,
        links: 0x1d8,
        parent: 0x2d0,
        peb: 0x2e0,
        name: 0x338,
        vad_root: 0x558,
        created: 0x1f8,
        exited: 0x5c0,
    };

    /// Reads a row of `eprocess-offsets.jsonl`.
    pub fn parse(row: &Value) -> Self {
        let offset = |name: &str| row[name].as_u64().map(|offset| offset as usize);
        let mut version = row["build"].as_str().unwrap().split('.');
        Self {
            version: [(); 3].map(|()| version.next().unwrap().parse().unwrap()),
            directory: offset("DirectoryTableBase").unwrap(),
            user_directory: offset("UserDirectoryTableBase"),
            pid: offset("UniqueProcessId").unwrap(),
            links: offset("ActiveProcessLinks").unwrap(),
            parent: offset("InheritedFromUniqueProcessId").unwrap(),
            peb: offset("Peb").unwrap(),
            name: offset("ImageFileName").unwrap(),
            vad_root: offset("VadRoot").unwrap(),
            created: offset("CreateTime").unwrap(),
            exited: offset("ExitTime").unwrap(),
        }
    }
}

/// Text as Windows keeps it.
pub fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}
