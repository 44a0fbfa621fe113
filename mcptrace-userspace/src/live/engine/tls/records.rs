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
