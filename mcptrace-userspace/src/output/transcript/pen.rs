//! The one way that a line reaches the transcript, so that nothing captured can get past [`safe`].

use std::fmt::{self, Write as _};
use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use jiff::tz::TimeZone;

use crate::analysis::calls::Call;
use crate::analysis::secrets::Masker;
use crate::evidence::Time;
use crate::output::text::safe;
use crate::protocol::Id;

#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Request,
    Good,
    Bad,
    Warning,
    Quiet,
    Heading,
}

impl Tone {
    fn style(self) -> Style {
        match self {
            Self::Request => AnsiColor::Cyan.on_default(),
            Self::Good => AnsiColor::Green.on_default(),
            Self::Bad => AnsiColor::Red.on_default(),
            Self::Warning => AnsiColor::Yellow.on_default(),
            Self::Quiet => Style::new().dimmed(),
            Self::Heading => Style::new().bold(),
        }
    }
}

/// The columns before a line's text.
#[derive(Clone, Copy, Default)]
pub struct Lead<'a> {
    pub seq: Option<u64>,
    pub time: Option<Time>,
    pub session: Option<&'a str>,
    pub id: Option<&'a Id>,
}

impl<'a> Lead<'a> {
    pub fn of(call: &'a Call) -> Self {
        Self { seq: None, time: call.time, session: call.session.as_deref(), id: call.id.as_ref() }
    }
}

pub struct Pen {
    color: bool,
    numbered: bool,
    masker: Masker,
    zone: TimeZone,
    /// The second of the latest line, and its clock time: the zone is consulted once a second.
    clock: (i64, String),
    text: String,
    lines: String,
}

impl Pen {
    pub fn new(color: bool, numbered: bool, masker: Masker) -> Self {
        let (clock, zone) = ((i64::MIN, String::new()), TimeZone::system());
        Self { color, numbered, masker, zone, clock, text: String::new(), lines: String::new() }
    }

    pub fn line(&mut self, lead: Lead, mark: &str, tone: Tone, body: fmt::Arguments) {
        if self.numbered {
            let seq = lead.seq.map(|seq| seq.to_string()).unwrap_or_default();
            let _ = write!(self.lines, "{seq:>6} ");
        }
        if let Some(time) = lead.time {
            self.write_time(time);
        }
        self.text.clear();
        let session = lead.session.or(lead.time.map(|_| "  "));
        for word in [session.unwrap_or(""), mark].into_iter().filter(|word| !word.is_empty()) {
            self.text.extend([&word[..word.floor_char_boundary(24)], " "]);
        }
        let _ = match lead.id {
            Some(id) if !id.is_string() && id.token().len() <= 24 => write!(self.text, "#{id:<2} "),
            Some(id) => write!(self.text, "#{} ", self.masker.excerpt(id.token().as_bytes(), 40)),
            None => Ok(()),
        };
        let _ = self.text.write_fmt(body);
        let _ = match (self.color, tone.style()) {
            (true, style) => writeln!(self.lines, "{style}{}{style:#}", safe(&self.text)),
            (false, _) => writeln!(self.lines, "{}", safe(&self.text)),
        };
    }

    /// A line with no columns.
    pub fn plain(&mut self, tone: Tone, body: fmt::Arguments) {
        self.line(Lead::default(), "", tone, body);
    }

    fn write_time(&mut self, time: Time) {
        let second = time.0.div_euclid(1_000_000_000);
        if self.clock.0 != second {
            self.clock =
                (second, self.zone.to_datetime(time.timestamp()).strftime("%T").to_string());
        }
        let _ = write!(
            self.lines,
            "{}.{:03} ",
            self.clock.1,
            time.0.rem_euclid(1_000_000_000) / 1_000_000
        );
    }

    pub fn flush(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let result = out.write_all(self.lines.as_bytes());
        self.lines.clear();
        result
    }
}
