//! The server's own log: a file a day, kept for a week. It holds no arguments and no captured text.

use std::fmt::Display;
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use super::data;
use crate::output::text::safe;

const DAYS_KEPT: i32 = 7;
const NAME: &str = "server-%Y-%m-%d.log";

pub struct Log {
    folder: PathBuf,
    /// The day of the last entry.
    day: Mutex<Date>,
}

impl Log {
    pub fn open(folder: PathBuf) -> Self {
        Self { folder, day: Mutex::new(Date::MIN) }
    }

    pub fn write(&self, text: impl Display) {
        self.write_at(Timestamp::now(), &text.to_string());
    }

    fn write_at(&self, now: Timestamp, text: &str) {
        let today = now.to_zoned(TimeZone::UTC).date();
        if self.day.lock().is_ok_and(|mut day| std::mem::replace(&mut *day, today) != today) {
            self.remove_before(today.saturating_sub(DAYS_KEPT.days()));
        }
        let line = format!("{now:.3} [{}] {}\n", std::process::id(), safe(text));
        data::log_to(&self.folder.join(today.strftime(NAME).to_string()), line.as_bytes());
    }

    fn remove_before(&self, oldest: Date) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            if Date::strptime(NAME, entry.file_name().as_encoded_bytes())
                .is_ok_and(|day| day < oldest)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_day_has_a_file_and_a_week_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("notes.txt"), "not the server's").unwrap();
        let log = Log::open(folder.path().into());
        for day in ["01", "02", "02", "09"] {
            log.write_at(format!("2026-03-{day}T23:59:59Z").parse().unwrap(), "two\nlines");
        }
        let mut names: Vec<_> =
            fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        assert_eq!(names, ["notes.txt", "server-2026-03-02.log", "server-2026-03-09.log"]);
        assert_eq!(fs::read_to_string(folder.path().join(&names[1])).unwrap().lines().count(), 2);
    }
}
