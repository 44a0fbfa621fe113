//! Recovers messages from memory.
