//! Remembers what to call each process and server of one input.

use std::sync::Arc;

use super::recent::Recent;
use crate::evidence::names::program;
use crate::evidence::{Process, Record, Session, SessionId};

/// Feed it every record of an input, in order. Its names are captured text, which must be masked when shown.
#[derive(Default)]
pub struct Names {
    programs: Recent<u32, Option<String>, 16384>,
    sessions: Recent<SessionId, Arc<Session>, 16384>,
}

impl Names {
    pub fn observe(&mut self, record: &Record) {
        match record {
            Record::Process(process) => self.learn(process),
            Record::Session(session) => {
                self.sessions.put(session.session.clone(), Arc::new(self.complete(session)));
            }
            _ => {}
        }
    }

    pub fn learn(&mut self, process: &Process) {
        // A record with no command line says nothing new. Any other replaces the name, even with none.
        if !process.cmdline.is_empty() {
            self.programs.put(process.pid, program(&process.cmdline));
        }
    }

    /// A session with the `program` of each end filled in, where the record itself has none.
    pub fn complete(&self, session: &Session) -> Session {
        let mut session = session.clone();
        for end in [&mut session.client, &mut session.server] {
            if end.program.is_none() {
                end.program = end.pid.and_then(|pid| self.process(pid)).map(String::from);
            }
        }
        session
    }

    /// The package, script or program that a process runs.
    pub fn process(&self, pid: u32) -> Option<&str> {
        self.programs.get(&pid)?.as_deref()
    }

    /// The latest record of a session, completed. `session.server.label()` is its server's name.
    pub fn session(&mut self, session: &SessionId) -> Option<&Arc<Session>> {
        self.sessions.get_mut(session).map(|session| &*session)
    }
}
