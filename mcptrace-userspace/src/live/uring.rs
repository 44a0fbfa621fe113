//! Chooses the probe for io_uring. Its tracepoint has had three lists of arguments since Linux 5.17, and a raw
//! tracepoint's program that reads the wrong one still loads.

use crate::btf::Btf;

pub const TRACEPOINT: &str = "io_uring_file_get";

/// `None` for a kernel that has no io_uring, or passes something unknown.
pub fn program(btf: &Btf<'_>) -> Option<&'static str> {
    match btf.tracepoint_arguments(TRACEPOINT)?[..] {
        [Some(b"io_kiocb"), None] => Some("io_uring_use"),
        [None, None, None, None] => Some("io_uring_use_5_18"),
        [None, None] => Some("io_uring_use_5_17"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INT: u32 = 1;
    const VOID_POINTER: u32 = 2;
    const REQUEST_POINTER: u32 = 4;

    /// Type information, as the kernel's `Documentation/bpf/btf.rst` lays it out, for a tracepoint with these types.
    fn kernel(arguments: &[u32]) -> Vec<u8> {
        let names = b"\0io_kiocb\0btf_trace_io_uring_file_get\0";
        let mut types = vec![0, 1 << 24, 4, 32, 0, 2 << 24, 0, 1, 4 << 24, 0, 0, 2 << 24, 3];
        types.extend([0, 13 << 24 | (arguments.len() as u32 + 1), 0, 0, VOID_POINTER]);
        types.extend(arguments.iter().flat_map(|argument| [0, *argument]));
        types.extend([0, 2 << 24, 5, 10, 8 << 24, 6]);
        let length = 4 * types.len() as u32;
        let header = [0x0001_eb9f, 24, 0, length, length, names.len() as u32];
        header.into_iter().chain(types).flat_map(u32::to_le_bytes).chain(*names).collect()
    }

    #[test]
    fn each_list_of_arguments_in_the_kernels_history_has_its_program() {
        for (arguments, expected) in [
            (&[VOID_POINTER, INT][..], Some("io_uring_use_5_17")),
            (&[VOID_POINTER, VOID_POINTER, INT, INT], Some("io_uring_use_5_18")),
            (&[REQUEST_POINTER, INT], Some("io_uring_use")),
            (&[REQUEST_POINTER], None),
        ] {
            assert_eq!(program(&Btf::parse(&kernel(arguments)).unwrap()), expected);
        }
    }
}
