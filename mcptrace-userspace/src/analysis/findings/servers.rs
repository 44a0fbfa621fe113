//! Tells one server from another, across sessions and inputs.

use std::sync::Arc;

use super::{Seen, quote};
use crate::analysis::provenance::Provenance;
use crate::analysis::recent::Recent;
use crate::analysis::secrets::Masker;
use crate::evidence::{ProcessEvent, Record, Session, SessionId};

/// The server's end of one session of one input.
#[derive(Clone)]
pub struct Server {
    pub input: Arc<str>,
    pub session: Arc<Session>,
}

impl Server {
    pub fn describe(&self, masker: Masker) -> String {
        let name =
            self.session.server.label().map_or("the server".into(), |name| quote(name, masker));
        format!("{name} ({})", quote(&*self.session.session, masker))
    }

    pub fn is_session_of(&self, other: &Self) -> bool {
        self.input == other.input && self.session.session == other.session.session
    }
}

#[derive(Default)]
pub struct Servers {
    sessions: Recent<(Arc<str>, SessionId), Arc<Session>, 16384>,
    exited: Recent<(Arc<str>, u32), (), 16384>,
}

impl Servers {
    pub fn learn(&mut self, input: &Provenance, record: &Record) {
        match record {
            Record::Session(session) => self
                .sessions
                .put((input.name().clone(), session.session.clone()), Arc::new(session.clone())),
            Record::Process(process) if process.event == Some(ProcessEvent::Exit) => {
                self.exited.put((input.name().clone(), process.pid), ())
            }
            _ => {}
        }
    }

    /// `None` for a message with no session.
    pub fn of(&self, seen: Seen) -> Option<Server> {
        let key = (seen.input.name().clone(), seen.message.session.clone()?);
        let unnamed = || Arc::new(Session { session: key.1.clone(), ..Session::default() });
        Some(Server {
            session: self.sessions.get(&key).cloned().unwrap_or_else(unnamed),
            input: key.0,
        })
    }

    /// Whether two sessions have one server, perhaps started again. Two that run at once are two, whatever they
    /// call themselves.
    pub fn same(&self, earlier: &Server, later: &Server) -> bool {
        let (a, b) = (&earlier.session.server, &later.session.server);
        let both_run = earlier.input == later.input
            && b.pid.is_some()
            && a.pid.is_some_and(|pid| self.exited.get(&(earlier.input.clone(), pid)).is_none());
        let one_place =
            a.pid.is_some() && a.pid == b.pid || a.address.is_some() && a.address == b.address;
        earlier.is_session_of(later)
            || match (&a.name, &b.name) {
                (Some(a), Some(b)) => a == b && (one_place || !both_run),
                _ => one_place,
            }
    }
}
