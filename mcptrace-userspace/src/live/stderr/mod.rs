//! Turns what processes write to their standard error into `log` records.
//!
//! The probes copy it for every traced process, because a server often says why it cannot start before anything shows
//! that it is a server. [`Held`] keeps such lines, in bounded memory, and they are written only if that is shown.

mod held;
mod lines;

use std::time::Duration;

use anyhow::Result;
use aya::maps::{Array, HashMap, MapData};
use mcptrace_common::stderr::{DUPLICATE_SLOTS, Duplicate, TAIL, TAIL_SIZE, TEXT, Tail, Text};

pub use self::held::Held;
use self::lines::Lines;
use super::event::{Clock, Plain, split};
use super::family::Family;
use super::probes::Probes;
use crate::evidence::{Record, Time};
use crate::procfs;

/// How long a process must have been silent before its unfinished line, or its tail, is written.
const QUIET: Duration = Duration::from_millis(250);

pub struct Stderr {
    clock: Clock,
    writers: foldhash::HashMap<u32, Writer>,
    tails: HashMap<MapData, u32, Plain<Tail>>,
    duplicates: Array<MapData, Plain<Duplicate>>,
    last_look: Time,
}

struct Writer {
    lines: Lines,
    /// When the latest tail began, and how many of its bytes have been taken. A tail that is read from the kernel's
    /// table arrives again as an event.
    tail_taken: (u64, u64),
}

/// The fields of a [`Tail`] before its text.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct TailStart {
    head: mcptrace_common::Head,
    file: u64,
    began: u64,
    written: u64,
}

impl Stderr {
    pub fn new(probes: &Probes, clock: Clock) -> Result<Self> {
        Ok(Self {
            clock,
            writers: Default::default(),
            tails: probes.take_map("TAILS")?.try_into()?,
            duplicates: probes.take_map("DUPLICATES")?.try_into()?,
            last_look: Time::default(),
        })
    }

    /// Takes an event of the kind [`TEXT`] or [`TAIL`].
    pub fn event(&mut self, kind: u16, bytes: &[u8], family: &mut Family, out: &mut Vec<Record>) {
        if kind == TEXT
            && let Some((Text { head, file, skipped }, text)) = split(bytes)
        {
            let time = self.clock.at(head.time);
            self.writer(head.pid, file, family).lines.add(time, skipped, text, out);
        } else if kind == TAIL
            && let Some((start, text)) = split::<TailStart>(bytes)
        {
            self.tail(start, text, family, out);
        }
    }

    fn writer(&mut self, pid: u32, file: u64, family: &mut Family) -> &mut Writer {
        if let Some(member) = family.find(pid) {
            member.files[2].id = file;
        }
        let new = || Writer { lines: Lines::new(pid), tail_taken: (0, 0) };
        self.writers.entry(pid).or_insert_with(new)
    }

    fn tail(&mut self, start: TailStart, text: &[u8], family: &mut Family, out: &mut Vec<Record>) {
        let time = self.clock.at(start.head.time);
        let writer = self.writer(start.head.pid, start.file, family);
        let (began, taken) = writer.tail_taken;
        let taken = if began == start.began { taken } else { 0 };
        if start.written > taken && text.len() >= TAIL_SIZE {
            writer.tail_taken = (start.began, start.written);
            let first = taken.max(start.written.saturating_sub(TAIL_SIZE as u64));
            let kept: Vec<u8> =
                (first..start.written).map(|at| text[(at % TAIL_SIZE as u64) as usize]).collect();
            writer.lines.add(time, first - taken, &kept, out);
        }
    }

    /// Gives a process's unfinished line, before the record of its exit.
    pub fn exited(&mut self, pid: u32, out: &mut Vec<Record>) {
        if let Some(mut writer) = self.writers.remove(&pid) {
            writer.lines.flush(out);
        }
    }

    /// Says that every event before `now` has been given.
    pub fn tick(&mut self, now: Time, family: &mut Family, out: &mut Vec<Record>) {
        if now.since(self.last_look) >= QUIET {
            self.last_look = now;
            self.flush(|time| now.since(time) >= QUIET, family, out);
        }
    }

    /// Gives all that is left, after the last event.
    pub fn finish(&mut self, family: &mut Family, out: &mut Vec<Record>) {
        self.flush(|_| true, family, out);
    }

    /// A process that floods its standard error and then hangs sends no event that would bring its tail.
    fn flush(&mut self, is_due: impl Fn(Time) -> bool, family: &mut Family, out: &mut Vec<Record>) {
        for pid in self.tails.keys().flatten().collect::<Vec<_>>() {
            if let Ok(Plain(Tail { head, file, began, written, text, .. })) =
                self.tails.get(&pid, 0)
                && head.pid == pid
                && is_due(self.clock.at(head.time))
            {
                self.tail(TailStart { head, file, began, written }, &text, family, out);
            }
        }
        for Writer { lines, .. } in self.writers.values_mut() {
            if is_due(lines.last_write()) {
                lines.flush(out);
            }
        }
    }

    /// Tells the probes of a duplicate that a process made before the capture. Node writes to a terminal through one.
    pub fn adopt(&mut self, pid: u32) {
        let target = |fd: u32| procfs::link(pid, format!("fd/{fd}"));
        let Some(terminal) = target(2).filter(|path| path.starts_with("/dev/pts")) else { return };
        let descriptors = procfs::numbered(pid, "fd").take(1024);
        if let Some(fd) =
            descriptors.filter(|fd| *fd > 2 && target(*fd).as_ref() == Some(&terminal)).last()
        {
            // The probes check that it is the same open file, so a wrong guess records nothing.
            let duplicate = Duplicate { pid, fd: fd as i32 };
            let _ = self.duplicates.set(pid % DUPLICATE_SLOTS, Plain(duplicate), 0);
        }
    }
}
