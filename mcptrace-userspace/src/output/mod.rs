//! Renders records and results for people and other systems.

pub mod transcript;
