//! Reads x86-64 programs and libraries: their symbols, their strings, and the functions that use a string.
//!
//! Nothing here knows about TLS. A file is hostile input, so whatever is malformed reads as absent.

mod elf;
mod function;
mod returns;
mod search;
#[cfg(test)]
mod tests;

pub use self::elf::{Binary, begins_with_name};
pub use self::function::Function;
pub use self::returns::return_points;
pub use self::search::{only, users_of};
