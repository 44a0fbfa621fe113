//! One event of the activity probes, and the paths that it carries.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use mcptrace_common::activity::{CUT, Call};

use crate::live::event::split;

/// From here up are the kernel's own codes for a call that it will restart.
const ERESTARTSYS: i64 = 512;

pub struct Report<'a> {
    pub call: Call,
    pub pieces: [&'a [u8]; 4],
}

impl<'a> Report<'a> {
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (call, mut rest) = split::<Call>(bytes)?;
        let pieces = call.lengths.map(|length| rest.split_off(..length.into()).unwrap_or_default());
        Some(Self { call, pieces })
    }

    /// `None` also where the call only has to be made again.
    pub fn error(&self) -> Option<i32> {
        let code = self.call.result.checked_neg().filter(|code| (1..ERESTARTSYS).contains(code))?;
        Some(code as i32).filter(|code| !matches!(*code, libc::EAGAIN | libc::EINTR))
    }

    /// Counted from `attached` for a call that began before it.
    pub fn duration(&self, attached: u64) -> Duration {
        Duration::from_nanos(self.call.head.time.saturating_sub(self.call.entered.max(attached)))
    }

    /// What the probes add to some calls: the flags of an opened file, or a socket's pending error.
    pub fn extra(&self) -> u64 {
        self.call.arguments[6]
    }

    pub fn is_socket(&self) -> bool {
        u32::from(self.call.mode) & libc::S_IFMT == libc::S_IFSOCK
    }

    pub fn is_inet(&self) -> bool {
        matches!(self.call.socket.family.into(), libc::AF_INET | libc::AF_INET6)
    }

    pub fn is_stream(&self) -> bool {
        i32::from(self.call.socket.kind) != libc::SOCK_DGRAM
    }

    /// The call's first or second path, from the process's root.
    pub fn path(&self, index: usize) -> Option<String> {
        let (folder, given) = (self.pieces[2 * index], self.pieces[2 * index + 1]);
        let is_root = index == 0 && u32::from(self.call.mode) & libc::S_IFMT == libc::S_IFDIR;
        if folder.is_empty() && given.is_empty() && !is_root {
            return None;
        }
        let names = folder.rsplit(|byte| *byte == 0);
        let names = names.chain(given.split(|byte| matches!(byte, b'/' | 0)));
        let names: Vec<_> = names.filter(|name| !matches!(*name, [] | [b'.'])).collect();
        let start = if self.call.head.flags & CUT != 0 { "…/" } else { "/" };
        Some(format!("{start}{}", String::from_utf8_lossy(&names.join(&b"/"[..]))))
    }

    /// The address that the call was given, or else the one that its socket is connected to.
    pub fn peer(&self) -> Option<String> {
        let socket = &self.call.socket;
        let connected = || {
            let address = match socket.family.into() {
                libc::AF_INET => IpAddr::from(*socket.remote.first_chunk::<4>()?),
                _ => Ipv6Addr::from(socket.remote).to_canonical(),
            };
            (socket.port != 0).then(|| SocketAddr::new(address, socket.port).to_string())
        };
        address(self.pieces[0]).or_else(connected)
    }
}

/// Reads a `struct sockaddr`.
fn address(bytes: &[u8]) -> Option<String> {
    let (family, rest) = bytes.split_first_chunk()?;
    let host: IpAddr = match u16::from_ne_bytes(*family).into() {
        libc::AF_INET => Ipv4Addr::from(*rest.get(2..)?.first_chunk::<4>()?).into(),
        libc::AF_INET6 => Ipv6Addr::from(*rest.get(6..)?.first_chunk::<16>()?).to_canonical(),
        libc::AF_UNIX => {
            let (mark, name) = rest.strip_prefix(&[0]).map_or(("", rest), |name| ("@", name));
            let name = name.split(|byte| *byte == 0).next()?;
            return Some(format!("unix:{mark}{}", String::from_utf8_lossy(name)));
        }
        _ => return None,
    };
    Some(SocketAddr::new(host, u16::from_be_bytes(*rest.first_chunk()?)).to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_relative_path_is_joined_to_its_folder() {
        let pieces: [&[u8]; 4] = [b"app\0srv\0", b"./data//a\0", b"", b"/etc/../b\0"];
        let report = Report { call: Call::default(), pieces };
        assert_eq!(report.path(0).as_deref(), Some("/srv/app/data/a"));
        assert_eq!(report.path(1).as_deref(), Some("/etc/../b"));
    }

    proptest! {
        #![proptest_config(crate::protocol::cases::seeded(500))]

        #[test]
        fn any_address_is_read_or_refused(family in 0u8..12, rest: Vec<u8>) {
            let least = match family { 1 => 0, 2 => 6, 10 => 22, _ => usize::MAX };
            let found = address(&[&[family, 0], &rest[..]].concat());
            prop_assert_eq!(found.is_some(), rest.len() >= least);
        }
    }
}
