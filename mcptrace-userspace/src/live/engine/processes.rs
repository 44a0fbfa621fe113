//! The traced processes, and their records.

use std::io;

use foldhash::{HashMap, HashSet};

use super::connections::Place;
use crate::evidence::{Process, ProcessEvent, Sink, Time};
use crate::live::event::Stream;

/// A process as the events have shown it so far.
#[derive(Default)]
pub struct Running {
    /// Whether it was traced from its start, so that it cannot be in the middle of a message.
    pub born: bool,
    /// Whether its name has been read since it last ran a program.
    pub named: bool,
    /// Its standard input, where that is a stream and its standard output is a terminal or a file.
    pub lone_input: Option<Stream>,
    pub places: HashSet<Place>,
}

/// The processes as of the records written so far, which is a moment behind the events.
pub struct Processes {
    known: HashMap<u32, Known>,
    /// The names of processes that hold the far end of a stream and are not traced.
    pub far_ends: HashMap<u32, String>,
    /// Where the whole host is traced, only processes that take part in a session get records.
    selective: bool,
    last_serial: u64,
}

struct Known {
    process: Process,
    written: bool,
    serial: u64,
}

impl Processes {
    pub fn new(selective: bool) -> Self {
        Self { known: HashMap::default(), far_ends: HashMap::default(), selective, last_serial: 0 }
    }

    pub fn update(&mut self, mut process: Process, sink: &mut dyn Sink) -> io::Result<()> {
        let before = self
            .known
            .remove(&process.pid)
            .filter(|known| known.process.start_ticks == process.start_ticks);
        // A fork keeps its parent's command line, and an exit has none left.
        let like =
            before.as_ref().or_else(|| self.known.get(&process.ppid?)).map(|known| &known.process);
        if let Some(like) = like.filter(|_| process.event != Some(ProcessEvent::Present)) {
            if process.cmdline.is_empty() {
                process.cmdline.clone_from(&like.cmdline);
            }
            process.container_id = process.container_id.or_else(|| like.container_id.clone());
        }
        self.last_serial += 1;
        let serial = before.as_ref().map_or(self.last_serial, |known| known.serial);
        let written = !self.selective || before.is_some_and(|known| known.written);
        if written {
            sink.put(process.clone().into())?;
        }
        if process.event != Some(ProcessEvent::Exit) {
            self.known.insert(process.pid, Known { process, written, serial });
        }
        Ok(())
    }

    /// Writes the record of a process that takes part in a session, unless it has one.
    pub fn mention(&mut self, pid: u32, sink: &mut dyn Sink) -> io::Result<()> {
        match self.known.get_mut(&pid) {
            Some(known) if !known.written => {
                known.written = true;
                sink.put(known.process.clone().into())
            }
            _ => Ok(()),
        }
    }

    /// The processes that have records and have not ended, as a new file must begin with them: parents first.
    pub fn present(&self, time: Time) -> Vec<Process> {
        let written = self.known.values().filter(|known| known.written);
        let (event, time) = (Some(ProcessEvent::Present), Some(time));
        let mut present: Vec<_> = written
            .map(|known| Process { event: event.clone(), time, ..known.process.clone() })
            .collect();
        present.sort_by_key(|process| (process.start_time, process.pid));
        present
    }

    /// A number that no other process has had, as others may have had the pid.
    pub fn serial(&self, pid: u32) -> Option<u64> {
        self.known.get(&pid).map(|known| known.serial)
    }

    pub fn rename(&mut self, pid: u32, comm: String) {
        if let Some(known) = self.known.get_mut(&pid) {
            known.process.comm = comm;
        }
    }

    pub fn comm(&self, pid: u32) -> Option<&String> {
        self.known.get(&pid).map(|known| &known.process.comm).or_else(|| self.far_ends.get(&pid))
    }

    /// Whether one process descends from the other, as a shell script's commands do from the shell.
    pub fn related(&self, a: u32, b: u32) -> bool {
        let line =
            |pid| std::iter::successors(Some(pid), |pid| self.known.get(pid)?.process.ppid).take(8);
        line(a).any(|pid| pid == b) || line(b).any(|pid| pid == a)
    }
}
