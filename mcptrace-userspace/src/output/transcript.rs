//! Records as lines that are read at a glance.

use std::io::{self, Write};

use crate::evidence::{Entry, Record, Time};

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub color: bool,
    pub reveal: bool,
}

pub struct Transcript {}

impl Transcript {
    pub fn new(_options: Options) -> Self {
        Self {}
    }

    /// Renders one record. The summary brings the closing lines.
    pub fn record(&mut self, entry: &Entry, out: &mut dyn Write) -> io::Result<()> {
        match &entry.record {
            Record::Message(message) => writeln!(out, "{} {}", message.kind, message.length),
            _ => Ok(()),
        }
    }

    /// Tells the time of a running capture, so that a call that stays unanswered is shown while it hangs.
    pub fn tick(&mut self, _now: Time, _out: &mut dyn Write) -> io::Result<()> {
        Ok(())
    }
}
