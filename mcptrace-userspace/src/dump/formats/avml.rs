//! AVML's compressed form: after each LiME-like header, a stream in Snappy's framing format and then its size.
//!
//! A frame holds 64 KiB at most and stands alone, so an index of the frames gives random access.

use std::collections::VecDeque;
use std::io::Read;
use std::sync::{Arc, Mutex};

use super::lime::{self, HEADER};
use super::{Addresses, Container, MAX_RUNS};
use crate::dump::memory::Run;
use crate::dump::source::{Source, number};

const MAGIC: &[u8] = b"AVML\x02\0\0\0";
const STREAM_START: &[u8] = b"\xff\x06\0\0sNaPpY";
const MAX_FRAME: u64 = 1 << 16;
/// Frames kept unpacked, for the small reads of page tables and kernel structures.
const CACHED: usize = 256;

pub fn read(file: &Arc<dyn Source>, size: u64, head: &[u8]) -> anyhow::Result<Option<Container>> {
    if !head.starts_with(MAGIC) {
        return Ok(None);
    }
    let mut container = Container::new("avml", Addresses::Physical, Vec::new());
    let mut frames =
        Frames { file: file.clone(), index: Vec::new(), size: 0, cache: Mutex::default() };
    let mut at = 0;
    while at < size {
        let offset = frames.size;
        let range = lime::range(&**file, at, MAGIC).filter(|_| container.runs.len() < MAX_RUNS);
        let indexed = range.and_then(|(address, length)| {
            at += HEADER;
            container.runs.push(Run { address, length, offset });
            frames.index_stream(&mut at, length, size)
        });
        if indexed.is_none() {
            container.gaps.push(lime::damage(at, size));
            break;
        }
        at += 8;
    }
    let size = frames.size;
    container.source = Some((Arc::new(frames), size));
    Ok(Some(container))
}

struct Frame {
    /// Where its bytes are among all the unpacked bytes.
    start: u64,
    offset: u64,
    packed: u32,
}

/// The unpacked bytes of all the ranges, one after another.
struct Frames {
    file: Arc<dyn Source>,
    index: Vec<Frame>,
    size: u64,
    cache: Mutex<VecDeque<(u64, Arc<Vec<u8>>)>>,
}

impl Frames {
    /// Moves `at` past frames that hold `length` bytes, or up to the first that is damaged.
    fn index_stream(&mut self, at: &mut u64, length: u64, file_size: u64) -> Option<()> {
        let end = self.size.checked_add(length)?;
        while self.size < end {
            // A type, a size, a checksum, and for packed data its unpacked size as a varint.
            let mut head = [0; 13];
            self.file.read_at(*at, &mut head);
            let packed = 4 + number(&head, 1, 3)?;
            let unpacked = match head[0] {
                0 => snap::raw::decompress_len(&head[8..]).ok()? as u64,
                1 => packed.checked_sub(8)?,
                0x80.. => 0,
                _ => return None,
            };
            // Tiny frames would make the index larger than the file's own data warrants.
            let is_sparse = self.index.len() as u64 > MAX_RUNS as u64 + self.size / 4096;
            let is_oversized = unpacked > MAX_FRAME.min(end - self.size)
                || (unpacked > 0
                    && packed > 8 + snap::raw::max_compress_len(MAX_FRAME as usize) as u64);
            if *at + packed > file_size || is_oversized || is_sparse {
                return None;
            }
            if unpacked > 0 {
                self.index.push(Frame { start: self.size, offset: *at, packed: packed as u32 });
            }
            self.size += unpacked;
            *at += packed;
        }
        Some(())
    }

    /// `None` where the frame fails its checksum.
    fn unpack(&self, frame: &Frame) -> Option<Arc<Vec<u8>>> {
        if let Some((_, bytes)) =
            self.cache.lock().ok()?.iter().find(|(start, _)| *start == frame.start)
        {
            return Some(bytes.clone());
        }
        let mut packed = vec![0; frame.packed as usize];
        self.file.read_at(frame.offset, &mut packed);
        let mut bytes = Vec::with_capacity(MAX_FRAME as usize);
        snap::read::FrameDecoder::new(STREAM_START.chain(&packed[..]))
            .read_to_end(&mut bytes)
            .ok()?;
        let bytes = Arc::new(bytes);
        let mut cache = self.cache.lock().ok()?;
        cache.truncate(CACHED - 1);
        cache.push_front((frame.start, bytes.clone()));
        Some(bytes)
    }
}

impl Source for Frames {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> usize {
        let first = self.index.partition_point(|frame| frame.start <= offset).saturating_sub(1);
        let (mut done, end) = (0, offset.saturating_add(buffer.len() as u64));
        for frame in self.index[first..].iter().take_while(|frame| frame.start < end) {
            let Some(bytes) = self.unpack(frame) else { break };
            let skipped = (offset + done as u64).checked_sub(frame.start);
            let Some(rest) = skipped.and_then(|skipped| bytes.get(skipped as usize..)) else {
                break;
            };
            let count = rest.len().min(buffer.len() - done);
            buffer[done..][..count].copy_from_slice(&rest[..count]);
            done += count;
        }
        done
    }

    fn is_file(&self) -> bool {
        false
    }
}
