//! Findings, for people and for CI.

mod group;
mod text;

pub use text::{NOTHING_FOUND, entries, write};
