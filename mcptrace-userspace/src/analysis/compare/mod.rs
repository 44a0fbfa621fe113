//! Sets live evidence beside what was recovered from memory.
