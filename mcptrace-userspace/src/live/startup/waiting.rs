//! Tells whether the command that the tracer starts is being started as an MCP server.
//!
//! A client whose configuration says `mcptrace live -- server` writes its first request while the probes load. The
//! client is not traced, so if the server dies before it reads, that request is the only sign that it was a server.

use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::protocol::{json, mcp};

const MAX_REQUEST: usize = 16 << 10;

/// Whether an MCP request is waiting to be read from a pipe or a socket. It is left there.
pub fn has_request(input: BorrowedFd) -> bool {
    let bytes = peek(input).unwrap_or_default();
    let line = bytes.split(|byte| *byte == b'\n').next().unwrap_or_default();
    json::get_string(line, &["method"]).is_some_and(|method| mcp::proves_mcp(&method, line))
}

fn peek(input: BorrowedFd) -> io::Result<Vec<u8>> {
    let (input, mut bytes) = (input.as_raw_fd(), vec![0; MAX_REQUEST]);
    let flags = libc::MSG_PEEK | libc::MSG_DONTWAIT;
    // SAFETY: the buffer is as long as the call is told.
    let peeked = unsafe { libc::recv(input, bytes.as_mut_ptr().cast(), bytes.len(), flags) };
    bytes.truncate(peeked.try_into().unwrap_or(0));
    if peeked < 0 {
        let (mut reader, writer) = io::pipe()?;
        // SAFETY: the call takes only descriptors. Where it fails, the new pipe is empty.
        unsafe { libc::tee(input, writer.as_raw_fd(), MAX_REQUEST, libc::SPLICE_F_NONBLOCK) };
        drop(writer);
        reader.read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    const REQUEST: &[u8] = b"{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"tools/list\"}\n";

    fn leaves_the_request(mut reader: impl Read + AsFd, mut writer: impl Write) {
        assert!(!has_request(reader.as_fd()));
        writer.write_all(REQUEST).unwrap();
        drop(writer);
        assert!(has_request(reader.as_fd()));
        let mut left = Vec::new();
        reader.read_to_end(&mut left).unwrap();
        assert_eq!(left, REQUEST);
    }

    #[test]
    fn a_request_is_seen_and_left_for_the_server() {
        let (reader, writer) = io::pipe().unwrap();
        leaves_the_request(reader, writer);
        let (reader, writer) = UnixStream::pair().unwrap();
        leaves_the_request(reader, writer);
    }
}
