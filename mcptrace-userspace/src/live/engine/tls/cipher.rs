//! What is known of one end that carries TLS, and what its ciphertext says of the probes.

use super::audit::{Audit, BULK};
use super::handshake::Handshake;
use super::records::{APPLICATION_DATA, CHANGE_CIPHER_SPEC, HANDSHAKE, records};
use crate::evidence::Time;
use crate::live::event::{Call, Stream};
use crate::protocol::{Access, Pair, Two};

/// The most ciphertext that is copied, once some plaintext has come, in the wait for the other direction's.
const MAX_AUDITED: u64 = 1 << 20;

/// An end that carries TLS.
#[derive(Default)]
pub struct Cipher {
    /// One stream serves both directions, unless the probes are on a cipher.
    pub plaintext: Pair<Access, Option<Stream>>,
    pub audit: Audit,
    /// Whether its ciphertext is no longer looked at.
    pub muted: bool,
    pub hung_up: bool,
    pub pid: u32,
    /// The calls that carried application data, and when the first did.
    pub bulk: Pair<Access, u32>,
    pub first_use: Option<Time>,
    /// When it last became a suspect.
    pub suspected: Time,
    /// Whether the capture saw it open. If not, its first call may have been blocked since before the probes.
    pub saw_handshake: bool,
    pub handshake: Option<Box<Handshake>>,
    /// Whether its process only passes the ciphertext on from another connection, which is judged in its place.
    pub is_tunnel: bool,
    pub reported: bool,
}

impl Cipher {
    pub fn has_plaintext(&self) -> bool {
        self.plaintext.values().any(Option::is_some)
    }

    /// Counts a call that begins with these bytes. True if it carries application data.
    pub fn count_call(&mut self, call: &Call, bytes: &[u8]) -> bool {
        self.saw_handshake |= records(bytes).any(|record| record.0 == HANDSHAKE);
        let data = || records(bytes).filter(|record| record.0 == APPLICATION_DATA);
        // A handshake's own encrypted records follow others in the same call.
        let is_data = data().any(|record| record.1 > BULK)
            && (bytes[0] == APPLICATION_DATA
                || call.access == Access::Write
                    && bytes[0] == CHANGE_CIPHER_SPEC
                    && data().count() > 1);
        if is_data {
            self.bulk[call.access] += 1;
            self.first_use.get_or_insert(call.time);
        }
        is_data
    }

    /// Whether it has carried application data. `is_probed`: its process has TLS probes.
    pub fn is_used(&self, is_probed: bool) -> bool {
        // The rest of a handshake and session tickets look like application data, so one direction shows little.
        let (read, written) = (self.bulk[Access::Read], self.bulk[Access::Write]);
        read > 0 && written > 0
            || read + written > if self.saw_handshake && is_probed { 4 } else { 0 }
    }

    /// Whether its ciphertext can show nothing more: the probes have proved themselves, or it has its gap.
    pub fn is_exhausted(&self) -> bool {
        let is_long = self.audit.ciphertext_bytes() > MAX_AUDITED;
        if !self.has_plaintext() {
            return is_long && self.reported;
        }
        let is_done = |access| {
            self.plaintext[access].is_some()
                && (self.audit.is_verified(access) || is_long && self.audit.missing(true).is_none())
        };
        Access::BOTH.into_iter().all(is_done)
    }
}
