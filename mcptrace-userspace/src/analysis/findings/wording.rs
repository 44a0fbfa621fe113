//! Pieces of the sentences that findings are made of.

use crate::analysis::calls::Call;
use crate::analysis::secrets::Masker;

/// Captured text, masked and shortened to fit in a sentence.
pub fn quote(text: impl AsRef<[u8]>, masker: Masker) -> String {
    masker.excerpt(text.as_ref(), 100)
}

/// Such as `tools/call echo (id 7)`.
pub fn named(call: &Call, masker: Masker) -> String {
    let id = call.id.as_ref().map(|id| format!(" (id {})", quote(id.token(), masker)));
    String::from(call.title(masker)) + &id.unwrap_or_default()
}

/// The text of a call's error, to end a sentence.
pub fn detail(call: &Call, masker: Masker) -> String {
    let shown = |text: &String| format!(": \"{}\"", masker.excerpt(text.as_bytes(), 200));
    call.detail.as_ref().map(shown).unwrap_or_default()
}
