//! Checks the machine.
