//! Findings, for people and for CI.

mod group;
pub mod junit;
pub mod sarif;
mod text;

pub use text::{NOTHING_FOUND, entries, write};
