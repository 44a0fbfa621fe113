//! OpenSSL by its symbols, in a shared library or in a program such as Node. BoringSSL, LibreSSL and aws-lc have the
//! same functions.

use super::interface::{Hook, Library, Probe};
use crate::live::tls::code::Binary;

pub struct OpenSsl;

impl Library for OpenSsl {
    fn name(&self) -> &'static str {
        "OpenSSL"
    }

    fn find(&self, binary: &Binary) -> Option<Vec<Hook>> {
        let [free, moves @ ..] =
            binary.symbols(["SSL_free", "SSL_write", "SSL_write_ex", "SSL_read", "SSL_read_ex"]);
        moves.iter().find_map(|address| *address)?;
        let probes = [Probe::SslWrite, Probe::SslWriteEx, Probe::SslRead, Probe::SslReadEx];
        let calls =
            probes.into_iter().zip(moves).filter_map(|(probe, at)| Some(Hook::call(probe, at?)));
        Some(
            free.map(|at| Hook::instruction(Probe::SslFree, at)).into_iter().chain(calls).collect(),
        )
    }
}
