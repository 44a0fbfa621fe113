//! What the engine is told once, at its start.

use serde::{Deserialize, Serialize};

use crate::protocol::Limits;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Config {
    pub limits: Limits,
    /// The bytes held for unfinished messages, all streams together.
    pub max_held: usize,
    /// Whether the whole host is traced.
    pub all: bool,
}
