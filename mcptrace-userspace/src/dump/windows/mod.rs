//! Reads the processes of a Windows x64 kernel from physical memory.

use std::collections::BTreeSet;

use super::formats::Container;
use super::machine::Attempt;
use super::memory::Memory;

/// What the sweep looks for on this module's behalf.
pub const SIGNS: &[&[u8]] = &[];

/// `signs` has the addresses of each of [`SIGNS`].
pub fn read(_memory: &Memory, _container: &Container, _signs: &[BTreeSet<u64>]) -> Attempt {
    Ok(None)
}
