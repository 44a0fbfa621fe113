//! The unencrypted framing of TLS.

pub const CHANGE_CIPHER_SPEC: u8 = 20;
pub const ALERT: u8 = 21;
pub const HANDSHAKE: u8 = 22;
pub const APPLICATION_DATA: u8 = 23;

pub const HEADER: usize = 5;

/// The type and length of a record, from its header.
pub fn header(bytes: &[u8]) -> Option<(u8, u16)> {
    let &[kind @ 20..=23, 3, 0..=4, high, low] = bytes.first_chunk()? else { return None };
    let length = u16::from_be_bytes([high, low]);
    (length <= 18432).then_some((kind, length))
}

/// The type and length of each record that begins in these bytes.
pub fn records(mut bytes: &[u8]) -> impl Iterator<Item = (u8, u16)> {
    std::iter::from_fn(move || {
        let (kind, length) = header(bytes)?;
        bytes = bytes.get(HEADER + usize::from(length)..).unwrap_or_default();
        Some((kind, length))
    })
}

/// A record that some bytes are part of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    pub kind: u8,
    /// The whole record's length.
    pub length: u16,
    /// Whether its header ends in these bytes.
    pub begins: bool,
}

/// Follows the records of one direction across calls, which need not begin where a record does.
#[derive(Default)]
pub struct Follower {
    header: Vec<u8>,
    /// The current record, and how much of it is still to come.
    rest: Option<(Part, usize)>,
}

impl Follower {
    /// After bytes that are not records, it looks for a header at the start of each later run.
    pub fn push(&mut self, mut bytes: &[u8]) -> Vec<Part> {
        let mut parts = Vec::new();
        while !bytes.is_empty() {
            let (part, left) = match self.rest.take() {
                Some((part, left)) => (Part { begins: false, ..part }, left),
                None => {
                    let (taken, rest) =
                        bytes.split_at((HEADER - self.header.len()).min(bytes.len()));
                    self.header.extend(taken);
                    bytes = rest;
                    if self.header.len() < HEADER {
                        break;
                    }
                    let Some((kind, length)) = header(&std::mem::take(&mut self.header)) else {
                        break;
                    };
                    (Part { kind, length, begins: true }, length.into())
                }
            };
            parts.push(part);
            self.rest =
                left.checked_sub(bytes.len()).filter(|left| *left > 0).map(|left| (part, left));
            bytes = bytes.get(left..).unwrap_or_default();
        }
        parts
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::cases;

    proptest! {
        #![proptest_config(cases::seeded(200))]

        #[test]
        fn each_record_begins_once_wherever_the_calls_end(
            lengths in proptest::collection::vec(0..600_u16, 1..8),
            size in 1..700_usize,
        ) {
            let record = |length: &u16| [&[23, 3, 3][..], &length.to_be_bytes(), &vec![23; usize::from(*length)]].concat();
            let wire: Vec<_> = lengths.iter().flat_map(record).collect();
            let mut follower = Follower::default();
            let parts = wire.chunks(size).flat_map(|run| follower.push(run));
            prop_assert_eq!(parts.filter(|part| part.begins).map(|part| part.length).collect::<Vec<_>>(), lengths);
        }
    }
}
