//! The TLS libraries, one to a file, and the interface that they share.
//!
//! A library says which functions its plaintext passes through, and chooses for each the [`Probe`] that knows its
//! arguments. The probe in turn decides how a connection meets its socket.

mod boringssl;
mod gnutls;
mod go;
mod interface;
mod openssl;
mod openssl_stripped;
mod rustls;
mod unreadable;

use serde::{Deserialize, Serialize};

pub use self::interface::Probe;
use self::interface::{Hook, Library, Return};
use super::code::{Binary, return_points};
use super::uretprobes::ReturnProbes;

/// Of those that share a `family`, only the first that is found in a file is probed: they would see the same bytes.
const LIBRARIES: [&dyn Library; 6] = [
    &go::Go,
    &openssl::OpenSsl,
    &openssl_stripped::StrippedOpenSsl,
    &boringssl::BoringSsl,
    &gnutls::GnuTls,
    &rustls::Rustls,
];

/// A probe, and the offset in the file to put it at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    pub probe: Probe,
    pub offset: u64,
}

/// The TLS code of one file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Survey {
    /// In the order in which to attach them.
    pub sites: Vec<Site>,
    /// The names of the libraries that have sites.
    pub probed: Vec<String>,
    /// The names of those that are there and cannot be probed.
    pub unreadable: Vec<String>,
    /// Whether it asks the dynamic linker for GnuTLS.
    pub links_gnutls: bool,
}

impl Survey {
    /// Whether it has probes that name connections by their addresses, and none that says when one is freed.
    pub fn frees_silently(&self) -> bool {
        let has = |probes: &[Probe]| self.sites.iter().any(|site| probes.contains(&site.probe));
        has(&[Probe::SslRead, Probe::SslReadEx]) && !has(&[Probe::SslFree])
    }
}

pub fn survey(binary: &Binary, returns: ReturnProbes) -> Survey {
    let mut survey = Survey { links_gnutls: gnutls::is_linked(binary), ..Survey::default() };
    let mut families = Vec::new();
    for library in LIBRARIES {
        if families.contains(&library.family()) {
            continue;
        }
        let Some(hooks) = library.find(binary) else { continue };
        families.push(library.family());
        match sites(binary, &hooks, returns).filter(|sites| !sites.is_empty()) {
            Some(sites) => {
                survey.sites.extend(sites);
                survey.probed.push(library.name().into());
            }
            None => survey.unreadable.push(library.name().into()),
        }
    }
    survey.unreadable.extend(unreadable::find(binary).map(String::from));
    survey
}

/// `None` unless every hook can be placed. Return probes come first, so that a call whose entry is seen is seen to
/// its end.
fn sites(binary: &Binary, hooks: &[Hook], returns: ReturnProbes) -> Option<Vec<Site>> {
    let mut places = Vec::new();
    for hook in hooks {
        match (hook.returns, returns) {
            (Return::Ignored, _) => {}
            (_, ReturnProbes::Uretprobes) => places.push((Probe::TlsReturn, hook.address)),
            (kind, ReturnProbes::Instructions) => {
                let points = return_points(binary, hook.address, kind == Return::OfInternal)?;
                places.extend(points.into_iter().map(|at| (Probe::TlsReturnInstruction, at)));
            }
        }
    }
    // Functions can end in the same code.
    places.sort_by_key(|(_, address)| *address);
    places.dedup();
    let places = places.into_iter().chain(hooks.iter().map(|hook| (hook.probe, hook.address)));
    places
        .map(|(probe, address)| Some(Site { probe, offset: binary.file_offset(address)? }))
        .collect()
}
