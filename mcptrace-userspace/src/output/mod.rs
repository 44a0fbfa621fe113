//! Renders records and results for people and other systems.

pub mod activity;
pub mod compare;
pub mod diagnosis;
pub mod print;
pub mod show;
pub mod table;
pub mod text;
pub mod transcript;
