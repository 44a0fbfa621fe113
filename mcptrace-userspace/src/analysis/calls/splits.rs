//! Sessions that were parted from an earlier one, when a relay began to take part in it.

use crate::analysis::recent::Recent;
use crate::evidence::{Session, SessionId};

struct Split {
    from: Option<SessionId>,
    is_one_way: bool,
}

/// `None` until there is such a session, so that other captures need no look-up.
#[derive(Default)]
pub(super) struct Splits(Option<Recent<SessionId, Split, 4096>>);

impl Splits {
    pub fn session(&mut self, session: &Session) {
        if session.split_from.is_some() || session.one_way {
            let split = Split { from: session.split_from.clone(), is_one_way: session.one_way };
            self.0.get_or_insert_default().put(session.session.clone(), split);
        }
    }

    /// Whether a session holds only a filter's rewritten copies of messages that are paired in another.
    #[inline]
    pub fn holds_copies(&self, session: &Option<SessionId>) -> bool {
        self.get(session).is_some_and(|split| split.is_one_way)
    }

    /// The session that holds the requests from before the parting.
    pub fn earlier(&self, session: &Option<SessionId>) -> Option<&Option<SessionId>> {
        self.get(session).map(|split| &split.from)
    }

    #[inline]
    fn get(&self, session: &Option<SessionId>) -> Option<&Split> {
        self.0.as_ref()?.get(session.as_ref()?)
    }
}
