//! The records that `live` and `dump` write, their writer and their reader. `docs/evidence-format.md` is the contract.

pub mod activity;
pub mod attribution;
mod batches;
pub mod compression;
mod container;
mod conversation;
mod custody;
pub mod details;
pub mod file;
pub mod follow;
mod gap;
mod http;
pub mod index;
mod lifecycle;
mod lines;
pub mod memory;
mod message_line;
mod message_writer;
pub mod names;
pub mod place;
mod reader;
mod record;
mod reduced;
#[cfg(live)]
mod running;
mod search;
mod selection;
pub mod series;
pub mod stored;
mod times;
mod value;
mod writer;

pub use container::{Container, ContainerPatterns, ContainerTool, split_image};
pub use conversation::*;
pub use custody::Custody;
pub use gap::*;
pub use http::*;
pub use lifecycle::*;
pub use reader::{Integrity, ReadError, Reader};
pub use record::*;
pub use reduced::*;
pub use search::Match;
pub use selection::{Selection, program_name};
pub use value::{Address, Digest, Time};
pub use writer::{Tally, Writer};

/// The format version that this release writes, and the newest that it reads.
pub const FORMAT: u32 = 1;

/// Where a source of evidence puts its records.
pub trait Sink {
    fn put(&mut self, record: Record) -> std::io::Result<()>;
}

impl Sink for Vec<Record> {
    fn put(&mut self, record: Record) -> std::io::Result<()> {
        self.push(record);
        Ok(())
    }
}
