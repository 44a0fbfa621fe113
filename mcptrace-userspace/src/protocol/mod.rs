//! Bytes to messages. Nothing here does I/O, and both sources of evidence use it.

#[cfg(test)]
pub mod cases;
#[cfg(live)]
pub mod framing;
#[cfg(live)]
pub mod http;
pub mod json;
pub mod mcp;
mod message;
pub mod scanner;
#[cfg(live)]
pub mod wire;

pub use message::{Envelope, Fault, Id, Kind};

/// Bounds on what one message may cost.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Bytes in one message, also after decompression.
    pub message: usize,
    /// Levels of JSON nesting.
    pub depth: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { message: 64 << 20, depth: 512 }
    }
}
