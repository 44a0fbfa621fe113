//! Finds the functions that use a string, in a program with no symbols.
//!
//! Decoding hundreds of megabytes would take seconds. So the code is searched for bytes that could be a reference or a
//! call, and only the functions around those are decoded.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::Instruction;
use memchr::{memchr_iter, memmem};

use super::elf::Binary;
use super::function::{Function, MAX_LENGTH};

const LEA: u8 = 0x8d;
const CALL: u8 = 0xe8;
/// Bounds on the work that a hostile file can cause. Real programs stay far below them.
const MAX_REFERENCES: usize = 1024;
const MAX_CALLERS: usize = 8;
/// How many of the possible starts before a reference are tried.
const MAX_STARTS: usize = 8;

/// The only item, if there is exactly one. A probe goes only where a description fits a single function.
pub fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

/// The functions that take the address of one of these strings.
pub fn users_of(binary: &Binary, strings: &[u64]) -> Vec<Function> {
    if strings.is_empty() {
        return Vec::new();
    }
    let references = references(binary, strings);
    let mut functions = BTreeMap::new();
    let unwound = |reference| Some(binary.unwind_range(reference)?.start);
    let mut left = owners(binary, references, unwound, &mut functions);
    // A program that has a table for unwinding has all its compiled functions in it.
    left.retain(|at| unwound(*at).is_none_or(|start| at - start > MAX_LENGTH));
    if !left.is_empty() {
        let is_near = |target: u64| {
            left.get(left.partition_point(|at| *at < target))
                .is_some_and(|at| at - target < MAX_LENGTH)
        };
        let (first, last) = (left[0].saturating_sub(MAX_LENGTH), left[left.len() - 1]);
        let calls = calls(binary, |target| (first..=last).contains(&target) && is_near(target));
        let called = |reference: u64| {
            let nearest_first = calls.range(reference.saturating_sub(MAX_LENGTH)..=reference).rev();
            let real =
                nearest_first.filter(|(_, from)| from.iter().any(|at| is_instruction(binary, *at)));
            real.map(|(target, _)| *target).take(MAX_STARTS)
        };
        owners(binary, left.clone(), called, &mut functions);
    }
    functions.into_values().flatten().filter(|function| function.refers_to(strings)).collect()
}

/// Finds each reference's function: the first of its `starts` from which control reaches it. Adds what it decodes to
/// `functions`, and gives the references that are left.
fn owners<I: IntoIterator<Item = u64>>(
    binary: &Binary,
    mut references: Vec<u64>,
    starts: impl Fn(u64) -> I,
    functions: &mut BTreeMap<u64, Option<Function>>,
) -> Vec<u64> {
    references.retain(|reference| {
        !starts(*reference).into_iter().any(|start| {
            let function = functions.entry(start).or_insert_with(|| Function::at(binary, start));
            function.as_ref().is_some_and(|function| function.contains(*reference))
        })
    });
    references
}

/// The sorted places in the code whose bytes would give one of these addresses.
fn references(binary: &Binary, addresses: &[u64]) -> Vec<u64> {
    let absolute = addresses.iter().filter(|_| binary.is_fixed());
    let absolute = absolute.filter_map(|address| Some(u32::try_from(*address).ok()?.to_le_bytes()));
    let absolute: Vec<_> = absolute.map(|bytes| memmem::Finder::new(&bytes).into_owned()).collect();
    let mut found = BTreeSet::new();
    binary.blocks(".text", |start, code| {
        // The byte after the opcode says that the operand is relative to the next instruction.
        let relative = memchr_iter(LEA, code).filter(|at| {
            code.get(at + 1).is_some_and(|mode| mode & 0xc7 == 0x05)
                && relative_address(start, code, at + 2).is_some_and(|it| addresses.contains(&it))
        });
        let places = relative.chain(absolute.iter().flat_map(|finder| finder.find_iter(code)));
        let room = MAX_REFERENCES - found.len();
        found.extend(places.take(room).map(|at| start.wrapping_add(at as u64)));
    });
    found.into_iter().collect()
}

/// For each `wanted` address, some of the places whose bytes would call it.
pub(super) fn calls(binary: &Binary, wanted: impl Fn(u64) -> bool) -> BTreeMap<u64, Vec<u64>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    binary.blocks(".text", |start, code| {
        for at in memchr_iter(CALL, code) {
            if let Some(target) = relative_address(start, code, at + 1).filter(|it| wanted(*it)) {
                let callers = found.entry(target).or_default();
                callers
                    .extend((callers.len() < MAX_CALLERS).then(|| start.wrapping_add(at as u64)));
            }
        }
    });
    found
}

/// The address that the 32-bit offset at `at` gives, as the last part of an instruction.
fn relative_address(start: u64, code: &[u8], at: usize) -> Option<u64> {
    let offset = i32::from_le_bytes(*code.get(at..)?.first_chunk()?);
    Some(start.wrapping_add(at as u64 + 4).wrapping_add_signed(offset.into()))
}

/// Whether an instruction's opcode is at this address. Decoding that starts at a wrong byte falls into step within a
/// few instructions, so it is started well before, at several bytes, and most must agree.
fn is_instruction(binary: &Binary, address: u64) -> bool {
    let arrives = |back: &u64| {
        let mut at = address.saturating_sub(*back);
        while at < address {
            // A linker that shortens an indirect call leaves a prefix before it.
            let found = binary.instruction(at);
            let end = found.as_ref().map_or(at + 1, Instruction::next_ip);
            if at + 1 == address && end == address + 5 {
                return true;
            }
            at = end.max(at + 1);
        }
        at == address
    };
    [64, 83, 110].iter().filter(|back| arrives(back)).count() >= 2
}
