//! The live engine, on simulated arrangements of processes. The input is the simulation's seed.

use std::hash::BuildHasher;

use super::Target;

pub const ENGINE: Target =
    Target { check, seeds: || vec![b"mcptrace".into()], words: &[b"\x01|\xff"] };

fn check(input: &[u8]) -> usize {
    crate::live::simulate(foldhash::quality::FixedState::default().hash_one(input))
        .unwrap_or_else(|report| panic!("{report}"))
}
