//! What each library implements.

use serde::{Deserialize, Serialize};

use crate::live::tls::code::Binary;

pub trait Library: Sync {
    /// Its name in a gap.
    fn name(&self) -> &'static str;

    /// The same for libraries that are forms of one another, so that a file has only one of them.
    fn family(&self) -> &'static str {
        self.name()
    }

    /// `None` if the file does not have the library. No hooks if it does, and its functions were not all found.
    fn find(&self, binary: &Binary) -> Option<Vec<Hook>>;
}

/// An eBPF program, each of which reads one list of arguments.
///
/// The `Ssl` probes name a connection by its address, and the engine finds its socket among those that the same thread
/// used. The `Aead` probes see one record at a time, with a separate name for each direction, and are matched to a
/// socket by the records' lengths. The `Go` probes read the socket's descriptor from the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    /// `(connection, buffer, length)`, which returns the count of bytes.
    SslRead,
    SslWrite,
    /// `(connection, buffer, length, &count)`
    SslReadEx,
    SslWriteEx,
    /// `(connection, buffer, length, flags, &count)`
    SslWriteEx2,
    /// A function whose own writes repeat earlier ones.
    SslFlush,
    /// `(connection)`
    SslFree,
    AeadSeal,
    AeadSealScatter,
    AeadOpen,
    /// The end of a call that one of the probes above saw begin.
    TlsReturn,
    TlsReturnInstruction,
    GoRead,
    GoReadReturn,
    GoWrite,
    GoClose,
}

impl Probe {
    /// Its name in the object.
    pub fn program(self) -> String {
        let name = serde_json::to_value(self).unwrap_or_default();
        name.as_str().unwrap_or_default().to_owned()
    }
}

/// Whether a probe needs to see its function return.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Return {
    Ignored,
    OfPublic,
    /// All the function's callers are in this file, and call it directly.
    OfInternal,
}

/// A probe on an instruction, which is a function's first unless `returns` is ignored.
#[derive(Clone, Copy)]
pub struct Hook {
    pub probe: Probe,
    pub address: u64,
    pub returns: Return,
}

impl Hook {
    pub fn instruction(probe: Probe, address: u64) -> Self {
        Self { probe, address, returns: Return::Ignored }
    }

    /// On a function's entry and on its return.
    pub fn call(probe: Probe, address: u64) -> Self {
        Self { probe, address, returns: Return::OfPublic }
    }
}
