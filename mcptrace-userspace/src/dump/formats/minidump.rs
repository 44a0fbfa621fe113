//! Minidumps: the memory of one Windows process, from Task Manager, ProcDump or `MiniDumpWriteDump`.

use std::sync::Arc;

use ::minidump::format::{
    MINIDUMP_MEMORY_DESCRIPTOR, MINIDUMP_MEMORY_DESCRIPTOR64, MINIDUMP_MODULE, MINIDUMP_STREAM_TYPE,
};
use ::minidump::{Minidump, MinidumpMiscInfo, MinidumpModule};
use bytesize::ByteSize;
use scroll::{LE, Pread};

use super::{Addresses, Container, MAX_RUNS};
use crate::dump::memory::Run;
use crate::dump::source::{Source, number};
use crate::evidence::{Gap, Process, Time};

/// The signature, and the fixed half of the version.
const MAGIC: &[u8] = b"MDMP\x93\xa7";
/// Writers put the streams before the bulk of the memory, so only this much is parsed.
const MAX_STREAM_BYTES: u64 = 32 << 20;
const MAX_STREAMS: u64 = 4096;
/// `MiniDumpWithFullMemory` and `MiniDumpWithPrivateReadWriteMemory`.
const WITH_HEAP: u64 = 0x2 | 0x200;

type Dump<'a> = Minidump<'a, &'a [u8]>;

pub fn read(file: &Arc<dyn Source>, size: u64, head: &[u8]) -> anyhow::Result<Option<Container>> {
    if !head.starts_with(MAGIC) {
        return Ok(None);
    }
    let mut bytes = vec![0; size.min(MAX_STREAM_BYTES) as usize];
    let count = file.read_at(0, &mut bytes);
    Ok(Some(parse(&bytes[..count]).unwrap_or_else(|| {
        let whole = Run { address: 0, length: size, offset: 0 };
        let mut container = Container::new("minidump", Addresses::Offsets, vec![whole]);
        let detail = "its list of memory is missing, cut or damaged, so it is read as plain bytes, \
            with no pid or addresses; copy it again";
        container.gaps.push(Gap::new("image_damaged", detail));
        container
    })))
}

fn parse(bytes: &[u8]) -> Option<Container> {
    number(bytes, 8, 4).filter(|&streams| streams <= MAX_STREAMS)?;
    let dump = Minidump::read(bytes).ok()?;
    let full = full_memory(&dump);
    let has_heap = full.is_some() || dump.header.flags & WITH_HEAP != 0;
    let runs = full.or_else(|| selected_memory(&dump)).filter(|runs| !runs.is_empty())?;
    let total = runs.iter().fold(0u64, |total, run| total.saturating_add(run.length));
    let process = process(&dump, bytes);
    let owner = process.as_ref().map_or(String::new(), |it| format!(" of process {}", it.pid));
    let note =
        format!("it lists {} ranges of memory{owner}, {} in all", runs.len(), ByteSize(total));
    let runs = without_repeats(runs);

    let mut gaps = Vec::new();
    if process.is_none() {
        gaps.push(Gap::new("process_unknown", "the minidump does not name its process"));
    }
    if !has_heap {
        let detail = "this is a small dump, with stacks but no heap, so little can be found in it; take a full \
            one with `procdump -ma PID`, or \"Create memory dump file\" in Task Manager";
        gaps.push(Gap::new("no_heap", detail));
    }
    let container = Container::new("minidump", Addresses::Virtual(process.map(Box::new)), runs);
    Some(Container {
        time: time(dump.header.time_date_stamp),
        notes: vec![note],
        gaps,
        ..container
    })
}

// The crate's own lists drop every range of a file that is cut short, so the next two read their descriptors.

/// The `Memory64List`, whose ranges follow each other in the file.
fn full_memory(dump: &Dump) -> Option<Vec<Run>> {
    let (mut offset, descriptors) = {
        let stream = dump.get_raw_stream(MINIDUMP_STREAM_TYPE::Memory64ListStream as u32).ok()?;
        (number(stream, 8, 8)?, descriptors(&stream[16..], number(stream, 0, 8)?)?)
    };
    let run = |bytes: &[u8; 16]| {
        let range: MINIDUMP_MEMORY_DESCRIPTOR64 = bytes.pread_with(0, LE).ok()?;
        let run = Run { address: range.start_of_memory_range, length: range.data_size, offset };
        offset = offset.saturating_add(run.length);
        Some(run)
    };
    descriptors.iter().map(run).collect()
}

/// The `MemoryList`, whose ranges each say where they are.
fn selected_memory(dump: &Dump) -> Option<Vec<Run>> {
    let stream = dump.get_raw_stream(MINIDUMP_STREAM_TYPE::MemoryListStream as u32).ok()?;
    let run = |bytes: &[u8; 16]| {
        let range: MINIDUMP_MEMORY_DESCRIPTOR = bytes.pread_with(0, LE).ok()?;
        let (length, offset) = (range.memory.data_size.into(), range.memory.rva.into());
        Some(Run { address: range.start_of_memory_range, length, offset })
    };
    descriptors(entries(stream, 16)?, number(stream, 0, 4)?)?.iter().map(run).collect()
}

/// What follows the count in a list of `size`-byte entries. Some writers pad the count to 8 bytes.
fn entries(stream: &[u8], size: usize) -> Option<&[u8]> {
    stream.get(if stream.len() % size == 8 { 8 } else { 4 }..)
}

fn descriptors(bytes: &[u8], count: u64) -> Option<&[[u8; 16]]> {
    bytes.as_chunks().0.get(..usize::try_from(count).ok().filter(|&count| count <= MAX_RUNS)?)
}

/// A writer saves some memory once for each reason to save it, such as each frame of a stack. That is no damage.
fn without_repeats(mut runs: Vec<Run>) -> Vec<Run> {
    runs.sort_by_key(|run| run.address);
    let mut covered = 0u64;
    for run in &mut runs {
        let address = run.address.max(covered);
        let repeated = (address - run.address).min(run.length);
        *run = Run {
            address,
            length: run.length - repeated,
            offset: run.offset.saturating_add(repeated),
        };
        covered = address.saturating_add(run.length);
    }
    runs
}

fn process(dump: &Dump, bytes: &[u8]) -> Option<Process> {
    let info = dump.get_stream::<MinidumpMiscInfo>().ok()?.raw;
    let path = program_path(dump, bytes).unwrap_or_default();
    Some(Process {
        pid: *info.process_id()?,
        comm: path.rsplit(['\\', '/']).next()?.chars().take(255).collect(),
        start_time: info.process_create_time().copied().and_then(time),
        ..Process::default()
    })
}

/// The first module is the program. Reading the others would cost, in a hostile file, the square of its size.
fn program_path(dump: &Dump, bytes: &[u8]) -> Option<String> {
    let stream = dump.get_raw_stream(MINIDUMP_STREAM_TYPE::ModuleListStream as u32).ok()?;
    let module: MINIDUMP_MODULE = entries(stream, 108)?.pread_with(0, LE).ok()?;
    let module = MINIDUMP_MODULE { cv_record: Default::default(), ..module };
    Some(MinidumpModule::read(module, bytes, LE, None).ok()?.name)
}

fn time(unix_seconds: u32) -> Option<Time> {
    (unix_seconds != 0).then(|| Time(i64::from(unix_seconds) * 1_000_000_000))
}
