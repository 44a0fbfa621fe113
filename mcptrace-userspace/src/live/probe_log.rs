//! What the probes log, kept to be quoted in a gap. Printing it could block on a stalled terminal.

use std::sync::{Arc, Mutex};

use aya::Ebpf;
use aya_log::EbpfLogger;

pub struct ProbeLog {
    reader: EbpfLogger<FirstLine>,
    first: FirstLine,
}

#[derive(Clone, Default)]
struct FirstLine(Arc<Mutex<Option<String>>>);

impl ProbeLog {
    pub fn open(object: &mut Ebpf) -> anyhow::Result<Self> {
        let first = FirstLine::default();
        Ok(Self { reader: EbpfLogger::init_with_logger(object, first.clone())?, first })
    }

    /// The first line since the last call. The counters say how many there were.
    pub fn take(&mut self) -> Option<String> {
        self.reader.flush();
        self.first.0.lock().ok()?.take()
    }
}

impl log::Log for FirstLine {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        if let Ok(mut first) = self.0.lock() {
            first.get_or_insert_with(|| record.args().to_string());
        }
    }

    fn flush(&self) {}
}
