//! Activity as lines under the calls that caused it.

use crate::analysis::secrets::Masker;
use crate::evidence::activity::Activity;

pub struct Line {
    /// Masked, and not yet made safe for a terminal or a page.
    pub text: String,
    pub failed: bool,
}

/// Describes the activity records of one input, in order.
#[derive(Default)]
pub struct Lines {}

impl Lines {
    /// `None` for a record that is not worth a line. `in_call`: whether its process was serving a call.
    pub fn describe(
        &mut self,
        _record: &Activity,
        _in_call: bool,
        _masker: Masker,
    ) -> Option<Line> {
        None
    }
}
