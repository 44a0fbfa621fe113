//! Stands between the engine and the output. It learns from the records which processes are servers, and lets through
//! only those of the stage's own records that concern one.

use std::io;

use super::{Followed, Lifecycle};
use crate::evidence::{
    Basis, Direction, Log, Message, Process, ProcessEvent, Record, Session, SessionId, Sink,
    StartFailure, StartStep, Time, Transport,
};
use crate::live::Output;
use crate::protocol::Kind;

/// Beyond this many sessions, those that have no traced server are forgotten.
const MAX_SESSIONS: usize = 16384;

pub struct Filter<'a> {
    pub(super) stage: &'a mut Lifecycle,
    pub(super) output: &'a mut dyn Output,
}

impl Sink for Filter<'_> {
    fn put(&mut self, mut record: Record) -> io::Result<()> {
        match &mut record {
            Record::Message(message) => self.stage.message(message),
            Record::Noise(noise) => self.stage.disturbed(&noise.session),
            Record::Fragment(fragment) => self.stage.disturbed(&fragment.session),
            Record::Gap(gap) => self.stage.disturbed(&gap.session),
            Record::Process(process) => self.process(process)?,
            Record::Session(session) => {
                let is_new_server = self.stage.session(session);
                self.output.put(record)?;
                return if is_new_server { self.release_logs() } else { Ok(()) };
            }
            Record::Log(log) => return self.log(std::mem::take(log)),
            Record::Idle(idle) => {
                let followed = idle.session.as_ref().and_then(|id| self.stage.sessions.get(id));
                if !followed.is_some_and(|followed| followed.requests.confirms(idle)) {
                    return Ok(());
                }
            }
            Record::TlsFailure(failure) => {
                self.stage.startup.tls_failed(std::mem::take(failure), &mut self.stage.family);
                return Ok(());
            }
            _ => {}
        }
        self.output.put(record)
    }
}

impl Output for Filter<'_> {
    fn tick(&mut self, now: Time) -> io::Result<bool> {
        self.output.tick(now)
    }

    fn notice(&mut self, text: &str) {
        self.output.notice(text);
    }

    fn command_ended(&mut self) {
        self.output.command_ended();
    }

    fn should_rotate(&self, reply: bool) -> bool {
        self.output.should_rotate(reply)
    }

    fn rotate(&mut self, time: Time, present: Vec<Process>) -> io::Result<()> {
        self.output.rotate(time, present)
    }
}

impl Filter<'_> {
    fn log(&mut self, log: Log) -> io::Result<()> {
        match self.stage.family.stderr_owner(log.pid) {
            Some(server) => self.output.put(Log { session: server.session.clone(), ..log }.into()),
            None => {
                self.stage.held.add(log);
                Ok(())
            }
        }
    }

    /// Writes what the processes that are now known to be servers wrote before that.
    fn release_logs(&mut self) -> io::Result<()> {
        let family = &self.stage.family;
        let logs = self.stage.held.take(|pid| family.stderr_owner(pid).is_some());
        logs.into_iter().try_for_each(|log| self.log(log))
    }

    fn process(&mut self, process: &mut Process) -> io::Result<()> {
        if process.event == Some(ProcessEvent::Start) {
            self.stage.held.forget(process.pid);
        }
        let exited = process.time.filter(|_| process.event == Some(ProcessEvent::Exit));
        let Some((time, member)) = exited.zip(self.stage.family.get(process.pid)) else {
            return Ok(());
        };
        if let Some(signal) = member.signal_before(time) {
            (process.received_signal, process.signalled_by) = (Some(signal.number), signal.sender);
        }
        if self.stage.awaited.take_if(|pid| *pid == process.pid).is_some() {
            let failure = StartFailure {
                time: Some(time),
                pid: process.pid,
                program: Some(member.program()),
                step: Some(StartStep::Exit),
                basis: Some(Basis::Request),
                attempts: 1,
                command: member.cmdline.to_vec(),
                ..StartFailure::default()
            };
            self.stage.family.mark_server(process.pid, None, None);
            self.release_logs()?;
            self.output.put(failure.into())?;
        }
        Ok(())
    }
}

impl Lifecycle {
    /// Names the server of a session in which nobody has read anything. True if a process is newly known as a server.
    fn session(&mut self, session: &mut Session) -> bool {
        self.awaited = None;
        let is_stdio = session.transport == Some(Transport::Stdio);
        let known = self.sessions.get(&session.session).map(|known| known.session.server.pid);
        if is_stdio && session.server.pid.is_none() {
            let first_request = session.client.pid.zip(session.time).filter(|_| known.is_none());
            let addressee = first_request.and_then(|(pid, time)| self.family.addressee(pid, time));
            session.server.pid = known.flatten().or(addressee);
            if let Some(server) = session.server.pid.and_then(|pid| self.family.get(pid)) {
                session.server.comm = Some(server.comm.clone());
                session.server.program = (!server.is_fork).then(|| server.program());
            }
        }
        if let Some(client) = session.client.pid.filter(|_| is_stdio && known.is_none()) {
            self.startup.asked(client);
        }
        if self.sessions.len() >= MAX_SESSIONS {
            self.sessions
                .retain(|_, known| is_on_stdio(known) && known.session.server.pid.is_some());
        }
        let new = || Followed {
            session: Session::default(),
            is_answered: false,
            requests: Default::default(),
        };
        self.sessions.entry(session.session.clone()).or_insert_with(new).session = session.clone();

        let Some(server) = session.server.pid else { return false };
        let stdio = Some(&session.session).filter(|_| is_stdio);
        let is_marked = self.family.get(server).is_some_and(|member| {
            member.is_server && (!is_stdio || member.session.as_ref() == stdio)
        });
        if !is_marked {
            self.family.mark_server(server, session.client.pid, stdio);
        }
        !is_marked
    }

    fn message(&mut self, message: &Message) {
        let Some(id) = &message.session else { return };
        let Some(followed) = self.sessions.get_mut(id) else { return };
        let is_stdio = is_on_stdio(followed);
        if is_stdio {
            followed.requests.message(message);
        }
        if !followed.is_answered
            && message.kind == Kind::Response
            && message.direction == Some(Direction::ToClient)
        {
            followed.is_answered = true;
            let client = followed.session.client.pid.filter(|_| is_stdio);
            self.startup.answered(&followed.session, client);
            if !is_stdio {
                self.sessions.remove(id);
            }
        }
    }

    fn disturbed(&mut self, session: &Option<SessionId>) {
        match session {
            Some(id) => {
                self.sessions.get_mut(id).into_iter().for_each(|it| it.requests.disturbed())
            }
            None => self.sessions.values_mut().for_each(|it| it.requests.disturbed()),
        }
    }
}

fn is_on_stdio(followed: &Followed) -> bool {
    followed.session.transport == Some(Transport::Stdio)
}
