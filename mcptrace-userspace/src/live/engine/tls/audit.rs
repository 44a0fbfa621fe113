//! Checks the probes against the ciphertext: application data that moves must show as plaintext.
//!
//! A probe on the wrong function, or a program that goes round the probed one, gives no error of its own. TLS 1.3
//! sends its handshake and its session tickets as application data too, and those have no plaintext.

use super::records::{APPLICATION_DATA, Follower, HANDSHAKE, Part};
use crate::protocol::{Access, Pair, Two};

/// A record longer than this is neither an alert nor the end of a handshake.
pub const BULK: u16 = 100;
/// The lengths of an encrypted `Finished` in TLS 1.3, with SHA-256 and with SHA-384.
const FINISHED: [u16; 2] = [53, 69];
/// More than a cipher's tag and any usual padding add to a record.
const MAX_OVERHEAD: u64 = 1024;

#[derive(Default)]
pub struct Audit {
    stage: Stage,
    directions: Pair<Access, Direction>,
}

/// Where it holds an access, that is what this end does to the client's bytes.
#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    New,
    Handshake(Access),
    Established(Access),
    /// The handshake was before the capture.
    JoinedLate,
}

#[derive(Default)]
struct Direction {
    follower: Follower,
    /// How far the socket has got.
    ciphertext: u64,
    handshake_records: u32,
    /// The length of the first record that may have been a session ticket.
    ticket: Option<u16>,
    tickets: u32,
    /// The records that must hold application data, and their bytes.
    records: u64,
    data: u64,
    plaintext: u64,
    verified: bool,
    /// Whether the other direction has had plaintext since this one had data.
    overtaken: bool,
}

impl Audit {
    /// Takes a socket's bytes, or `None` for some that were not seen, and the position after them. Gives the lengths of
    /// the records of application data that they are part of.
    pub fn ciphertext(&mut self, access: Access, bytes: Option<&[u8]>, position: u64) -> Vec<u16> {
        let direction = &mut self.directions[access];
        direction.ciphertext = direction.ciphertext.max(position);
        if bytes.is_none() {
            direction.follower = Follower::default();
        }
        let parts = direction.follower.push(bytes.unwrap_or_default());
        parts.iter().filter(|part| part.begins).for_each(|part| self.record(access, *part));
        self.verify(access);
        parts.iter().filter(|part| part.kind == APPLICATION_DATA).map(|part| part.length).collect()
    }

    fn record(&mut self, access: Access, Part { kind, length, .. }: Part) {
        if self.stage == Stage::New {
            self.stage =
                if kind == HANDSHAKE { Stage::Handshake(access) } else { Stage::JoinedLate };
        }
        let direction = &mut self.directions[access];
        direction.handshake_records += u32::from(kind == HANDSHAKE);
        if kind != APPLICATION_DATA {
            return;
        }
        if self.stage == Stage::Handshake(access) && FINISHED.contains(&length) {
            self.stage = Stage::Established(access);
        }
        let may_be_ticket = match self.stage {
            // In TLS 1.3 a side has one unencrypted handshake record, or two after a retry. In TLS 1.2 the client has
            // three in a full handshake, and nothing but application data is sent as such.
            Stage::Handshake(client) if self.directions[client].handshake_records < 3 => return,
            Stage::Handshake(_) => false,
            Stage::Established(client) => access != client,
            Stage::New | Stage::JoinedLate => true,
        };
        let direction = &mut self.directions[access];
        if length <= BULK {
            return;
        }
        // A server sends one ticket, or two of one size.
        if may_be_ticket
            && direction.tickets < 2
            && *direction.ticket.get_or_insert(length) == length
        {
            direction.tickets += 1;
        } else {
            direction.records += 1;
            direction.data += u64::from(length);
        }
    }

    pub fn plaintext(&mut self, access: Access, length: u64) {
        self.directions[access].plaintext += length;
        let other = &mut self.directions[access.opposite()];
        other.overtaken |= other.records > 0;
        self.verify(access);
    }

    /// A read cannot give more than has arrived, and writes must account for what has left.
    fn verify(&mut self, access: Access) {
        let direction = &mut self.directions[access];
        let fits = match access {
            Access::Read => {
                direction.plaintext <= direction.ciphertext || self.stage == Stage::JoinedLate
            }
            Access::Write => {
                direction.data <= direction.plaintext + MAX_OVERHEAD * direction.records
            }
        };
        direction.verified |= fits && direction.plaintext > 0 && direction.ciphertext > 0;
    }

    pub fn is_verified(&self, access: Access) -> bool {
        self.directions[access].verified
    }

    pub fn ciphertext_bytes(&self) -> u64 {
        self.directions.values().map(|direction| direction.ciphertext).sum()
    }

    /// A direction whose application data has had no fitting plaintext. Until the connection has `ended`, a call may
    /// only be slow to return, so the conversation must have gone on without it.
    pub fn missing(&self, ended: bool) -> Option<Access> {
        Access::BOTH.into_iter().find(|access| {
            let direction = &self.directions[*access];
            direction.records > 0 && !direction.verified && (ended || direction.overtaken)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Access::{Read, Write};

    fn send(audit: &mut Audit, access: Access, records: &[(u8, u16)]) {
        for (kind, length) in records {
            let bytes = [&[*kind, 3, 3][..], &length.to_be_bytes(), &vec![0; usize::from(*length)]]
                .concat();
            audit.ciphertext(
                access,
                Some(&bytes),
                audit.directions[access].ciphertext + bytes.len() as u64,
            );
        }
    }

    /// A TLS 1.3 client with a certificate, which has sent a request and received two tickets (RFC 8446, 2).
    fn waiting_client() -> Audit {
        let mut audit = Audit::default();
        send(&mut audit, Write, &[(22, 512)]);
        send(&mut audit, Read, &[(22, 122), (20, 1), (23, 3000), (23, 281), (23, 69)]);
        send(&mut audit, Write, &[(20, 1), (23, 900), (23, 281), (23, 69), (23, 317)]);
        audit.plaintext(Write, 300);
        send(&mut audit, Read, &[(23, 250), (23, 250)]);
        audit
    }

    #[test]
    fn a_handshake_and_its_tickets_need_no_plaintext() {
        let mut audit = waiting_client();
        send(&mut audit, Read, &[(23, 19)]);
        assert_eq!(audit.missing(true), None);
    }

    #[test]
    fn a_reply_needs_plaintext_that_could_have_come_from_it() {
        for (plaintext, missing) in [(0, Some(Read)), (1 << 40, Some(Read)), (400, None)] {
            let mut audit = waiting_client();
            send(&mut audit, Read, &[(23, 417)]);
            audit.plaintext(Read, plaintext);
            assert_eq!((audit.missing(false), audit.missing(true)), (None, missing));
            audit.plaintext(Write, 300);
            assert_eq!(audit.missing(false), missing);
        }
    }

    #[test]
    fn in_tls_1_2_the_first_record_is_data() {
        let mut audit = Audit::default();
        send(&mut audit, Read, &[(22, 200)]);
        send(&mut audit, Write, &[(22, 90), (22, 1000)]);
        send(&mut audit, Read, &[(22, 37), (20, 1), (22, 40), (23, 324)]);
        audit.plaintext(Read, 300);
        send(&mut audit, Write, &[(20, 1), (22, 40), (23, 5024)]);
        audit.plaintext(Write, 1);
        assert_eq!(audit.missing(true), Some(Write));
    }
}
