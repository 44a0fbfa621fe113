//! The live side: each distinct message, and how well each process was watched.

use std::collections::{HashMap, HashSet};

use super::content::Content;
use super::memory::Memory;
use super::{Identity, read_through};
use crate::analysis::envelope::Citation;
use crate::analysis::inputs::Input;
use crate::evidence::{
    Digest, Gap, Header, Message, Process, ProcessEvent, Record, SessionId, Source, Targets, Time,
};

/// A row cites this many sightings of one content; `live_count` has them all.
const MOST_CITED: usize = 100;
/// How many wrappers may stand above an end. It also ends the walk where parents form a cycle.
const MOST_WRAPPERS: usize = 16;

/// An index into [`Capture::processes`].
type Life = usize;

/// One distinct content.
pub struct Seen {
    pub content: Content,
    pub count: u64,
    pub time: Option<Time>,
    pub records: Vec<Citation>,
    /// Its senders, receivers and relays.
    pub ends: HashSet<Life>,
    /// The fragments in memory that are pieces of it.
    pub pieces: Vec<usize>,
}

/// A process that the capture names.
pub struct Watched {
    pub identity: Identity,
    parent: Option<Life>,
    /// False for one that is only known as the far end of a stream.
    pub traced: bool,
    /// Whether all that is in its memory came there while it was traced.
    pub from_start: bool,
    pub exited: bool,
    pub sessions: HashSet<SessionId>,
    has_gap: bool,
}

pub struct Capture {
    pub header: Header,
    /// The time of the last record.
    pub end: Option<Time>,
    pub messages: Vec<Seen>,
    pub processes: Vec<Watched>,
    /// How many distinct messages each fragment is a piece of.
    pub piece_uses: HashMap<usize, u32>,
    by_hash: HashMap<Digest, usize>,
    /// Each process that has had a pid, the latest last.
    by_pid: HashMap<u32, Vec<Life>>,
    session_ends: HashMap<SessionId, Vec<Life>>,
    gap_sessions: HashSet<SessionId>,
    /// Something was missed, and whose it was is not known.
    gap_anywhere: bool,
}

impl Capture {
    pub fn read(live: &mut Input, memory: &Memory) -> anyhow::Result<Self> {
        let header = live.header().cloned();
        let mut capture = Self {
            header: header.unwrap_or_else(|| Header {
                time: None,
                ..Header::new(Source::Live, Targets::default())
            }),
            end: None,
            messages: Vec::new(),
            processes: Vec::new(),
            piece_uses: HashMap::new(),
            by_hash: HashMap::new(),
            by_pid: HashMap::new(),
            session_ends: HashMap::new(),
            gap_sessions: HashSet::new(),
            gap_anywhere: false,
        };
        for pid in capture.header.targets.pids.clone() {
            capture.process(&Process { pid, ..Process::default() });
        }
        let lacks = read_through(live, |citation, record| capture.add(citation, record, memory))?;
        capture.gap_anywhere |= lacks.records;
        Ok(capture)
    }

    /// The process of the capture that this one of an image is.
    pub fn find(&self, process: Identity) -> Option<&Watched> {
        self.life_of(process).map(|life| &self.processes[life])
    }

    pub fn is_end(&self, process: Identity, of: &Seen) -> bool {
        self.life_of(process).is_some_and(|life| of.ends.contains(&life))
    }

    /// Whether the process started an end, as `npx` and `sh -c` do, and so may hold the end's pipes.
    pub fn is_wrapper(&self, process: Identity, of: &Seen) -> bool {
        let parent = |&life: &Life| self.processes[life].parent;
        let above = |end| std::iter::successors(parent(end), parent).take(MOST_WRAPPERS);
        self.life_of(process)
            .is_some_and(|life| of.ends.iter().flat_map(above).any(|other| other == life))
    }

    pub fn has_gap(&self, process: &Watched) -> bool {
        self.gap_anywhere || process.has_gap || !process.sessions.is_disjoint(&self.gap_sessions)
    }

    fn life_of(&self, process: Identity) -> Option<Life> {
        let lives = self.by_pid.get(&process.pid)?;
        lives.iter().rev().copied().find(|&life| self.processes[life].identity.is(process))
    }

    fn add(&mut self, citation: Citation, record: Record, memory: &Memory) {
        match record {
            Record::Process(process) => {
                self.end = self.end.max(process.time);
                self.process(&process);
            }
            Record::Session(session) => {
                let pids = [session.client.pid, session.server.pid];
                let ends = self.join(pids.into_iter().flatten(), Some(&session.session));
                self.session_ends.insert(session.session, ends);
            }
            Record::Message(message) => {
                self.end = self.end.max(message.time);
                self.message(citation, message, memory);
            }
            Record::Gap(gap) => self.gap(gap),
            Record::Summary(summary) => self.end = self.end.max(summary.time),
            _ => {}
        }
    }

    /// The process that has this pid now.
    fn current(&mut self, pid: u32) -> Life {
        match self.by_pid.get(&pid).and_then(|lives| lives.last()) {
            Some(&life) => life,
            None => self.begin(pid),
        }
    }

    fn begin(&mut self, pid: u32) -> Life {
        self.by_pid.entry(pid).or_default().push(self.processes.len());
        self.processes.push(Watched {
            identity: Identity { pid, start_ticks: None },
            parent: None,
            traced: false,
            from_start: false,
            exited: false,
            sessions: HashSet::new(),
            has_gap: false,
        });
        self.processes.len() - 1
    }

    fn process(&mut self, process: &Process) {
        let mut life = self.current(process.pid);
        let known = &self.processes[life];
        if known.exited && process.event != Some(ProcessEvent::Exit) {
            life = self.begin(process.pid);
        }
        let parent = process.ppid.map(|ppid| self.current(ppid));
        // Until it runs a program, a child has its parent's memory, with all that came before the capture.
        let inherits_past = parent
            .map(|parent| &self.processes[parent])
            .is_some_and(|parent| parent.traced && !parent.from_start);
        let watched = &mut self.processes[life];
        watched.from_start |= match process.event {
            _ if self.header.is_from_start() => true,
            Some(ProcessEvent::Start) => !inherits_past,
            Some(ProcessEvent::Exec) => true,
            _ => false,
        };
        watched.traced = true;
        watched.exited = process.event == Some(ProcessEvent::Exit);
        watched.parent = watched.parent.or(parent);
        watched.identity.start_ticks = watched.identity.start_ticks.or(process.start_ticks);
    }

    fn join(&mut self, pids: impl Iterator<Item = u32>, session: Option<&SessionId>) -> Vec<Life> {
        let lives: Vec<_> = pids.map(|pid| self.current(pid)).collect();
        for &life in &lives {
            self.processes[life].sessions.extend(session.cloned());
        }
        lives
    }

    fn message(&mut self, citation: Citation, message: Message, memory: &Memory) {
        let pids = message.sender.iter().chain(&message.receiver).chain(&message.hops);
        let mut ends = self.join(pids.copied(), message.session.as_ref());
        ends.extend(
            message.session.as_ref().and_then(|id| self.session_ends.get(id)).into_iter().flatten(),
        );
        let index = *self.by_hash.entry(message.sha256).or_insert_with(|| {
            let pieces = memory.fragments.within(message.bytes());
            pieces.iter().for_each(|&piece| *self.piece_uses.entry(piece).or_default() += 1);
            let (time, with_value) = (message.time, memory.may_respell(&message));
            let content = Content::of(message, with_value);
            self.messages.push(Seen {
                content,
                count: 0,
                time,
                records: Vec::new(),
                ends: HashSet::new(),
                pieces,
            });
            self.messages.len() - 1
        });
        let seen = &mut self.messages[index];
        seen.count += 1;
        seen.ends.extend(ends);
        if seen.records.len() < MOST_CITED {
            seen.records.push(citation);
        }
    }

    fn gap(&mut self, gap: Gap) {
        self.gap_anywhere |= gap.pid.is_none() && gap.session.is_none();
        self.gap_sessions.extend(gap.session);
        if let Some(life) = gap.pid.map(|pid| self.current(pid)) {
            self.processes[life].has_gap = true;
            // What one end sent unseen, the other received unseen.
            self.gap_sessions.extend(self.processes[life].sessions.iter().cloned());
        }
    }
}
