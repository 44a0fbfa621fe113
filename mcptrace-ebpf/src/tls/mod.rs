//! TLS plaintext, with one file for each way in which libraries pass it.
//!
//! Userspace chooses the places to probe, and ties each connection to its socket.

mod aead;
mod calls;
mod go;
mod ssl;
