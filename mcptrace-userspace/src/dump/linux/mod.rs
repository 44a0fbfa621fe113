//! Reads the processes of a Linux kernel from physical memory.

use std::collections::BTreeSet;

use super::Options;
use super::formats::Container;
use super::machine::Attempt;
use super::memory::Memory;

pub const SIGNS: &[&[u8]] = &[];

pub fn read(_: &Memory, _: &Container, _: &[BTreeSet<u64>], _: &Options) -> Attempt {
    Ok(None)
}
