//! Libraries that have no probes. They are recognised only so that a gap can name them.

use crate::live::tls::code::Binary;

/// A function that each one exports, and its name.
const LIBRARIES: [(&str, &str); 5] = [
    // Its TLS is compiled while it runs, so there is no file to put a uprobe on.
    ("JNI_CreateJavaVM", "Java"),
    ("SSL_ImportFD", "NSS"),
    ("mbedtls_ssl_write", "Mbed TLS"),
    ("wolfSSL_write", "wolfSSL"),
    ("s2n_send", "s2n-tls"),
];

pub fn find(binary: &Binary) -> impl Iterator<Item = &'static str> {
    let found = binary.symbols(LIBRARIES.map(|(symbol, _)| symbol));
    LIBRARIES.into_iter().zip(found).filter_map(|((_, name), address)| address.map(|_| name))
}
