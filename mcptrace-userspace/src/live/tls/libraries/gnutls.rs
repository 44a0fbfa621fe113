//! GnuTLS, by its symbols.

use object::{Object, ObjectSection};

use super::interface::{Hook, Library, Probe};
use crate::live::tls::code::Binary;

/// The name may also be that of a library on top of it, such as `libcurl-gnutls.so.4`.
pub fn is_linked(binary: &Binary) -> bool {
    let names = binary.elf.section_by_name(".dynstr").and_then(|section| section.data().ok());
    names.is_some_and(|names| memchr::memmem::find(names, b"gnutls.so").is_some())
}

pub struct GnuTls;

impl Library for GnuTls {
    fn name(&self) -> &'static str {
        "GnuTLS"
    }

    fn find(&self, binary: &Binary) -> Option<Vec<Hook>> {
        let [receive, send, send2, uncork, deinit] = binary.symbols([
            "gnutls_record_recv",
            "gnutls_record_send",
            "gnutls_record_send2",
            "gnutls_record_uncork",
            "gnutls_deinit",
        ]);
        let hooks = [
            deinit.map(|at| Hook::instruction(Probe::SslFree, at)),
            // A corked session only buffers what is sent. Uncorking sends the buffer through the same function.
            uncork.map(|at| Hook::call(Probe::SslFlush, at)),
            // Since 3.6.3, `send` only calls `send2`.
            Some(Hook::call(Probe::SslWrite, send2.or(send)?)),
            Some(Hook::call(Probe::SslRead, receive?)),
        ];
        Some(hooks.into_iter().flatten().collect())
    }
}
