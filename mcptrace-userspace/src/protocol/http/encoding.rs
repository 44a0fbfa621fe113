//! Content codings, decoded as they stream, a bounded piece at a time.

use brotli_decompressor::{BrotliDecompressStream, BrotliResult, BrotliState, StandardAlloc};
use flate2::{Decompress, FlushDecompress, Status};
use zstd::stream::raw::{DParameter, Operation};

const PIECE: usize = 32 << 10;
/// RFC 9659 bounds the window of the zstd coding at 8 MiB.
const ZSTD_WINDOW_LOG: u32 = 23;

pub enum Coding {
    /// Until its first byte tells whether it has the zlib wrapper, which some senders leave out (RFC 9110, 8.4.1.2).
    Deflate,
    Flate(Decompress),
    Brotli(Box<BrotliState<StandardAlloc, StandardAlloc, StandardAlloc>>),
    Zstd(zstd::stream::raw::Decoder<'static>),
}

/// The data is damaged, or its consumer wants no more.
pub struct Stopped;

impl Coding {
    /// `None` for a coding that is not supported.
    pub fn new(name: &str) -> Option<Self> {
        Some(match name {
            "gzip" | "x-gzip" => Self::Flate(Decompress::new_gzip(15)),
            "deflate" => Self::Deflate,
            "br" => {
                let allocator = StandardAlloc::default;
                Self::Brotli(Box::new(BrotliState::new_strict(
                    allocator(),
                    allocator(),
                    allocator(),
                )))
            }
            "zstd" => {
                let mut decoder = zstd::stream::raw::Decoder::new().ok()?;
                decoder.set_parameter(DParameter::WindowLogMax(ZSTD_WINDOW_LOG)).ok()?;
                Self::Zstd(decoder)
            }
            _ => return None,
        })
    }

    /// The most memory that the decoder's window can take.
    pub fn window(&self) -> usize {
        match self {
            Self::Deflate | Self::Flate(_) => 64 << 10,
            Self::Brotli(_) => 16 << 20,
            Self::Zstd(_) => 1 << ZSTD_WINDOW_LOG,
        }
    }

    pub fn decode(
        &mut self,
        mut input: &[u8],
        mut take: impl FnMut(&[u8]) -> Result<(), Stopped>,
    ) -> Result<(), Stopped> {
        let mut output = [0; PIECE];
        loop {
            let (read, written) = self.step(input, &mut output).ok_or(Stopped)?;
            take(&output[..written])?;
            input = &input[read..];
            if read == 0 && written == 0 {
                return if input.is_empty() { Ok(()) } else { Err(Stopped) };
            }
        }
    }

    /// The bytes read and written.
    fn step(&mut self, input: &[u8], output: &mut [u8]) -> Option<(usize, usize)> {
        match self {
            Self::Deflate => {
                *self = Self::Flate(Decompress::new(input.first()? & 0x0f == 8));
                self.step(input, output)
            }
            Self::Flate(decoder) => {
                let before = (decoder.total_in(), decoder.total_out());
                let status = decoder.decompress(input, output, FlushDecompress::None).ok()?;
                let moved = (
                    (decoder.total_in() - before.0) as usize,
                    (decoder.total_out() - before.1) as usize,
                );
                if status == Status::StreamEnd {
                    // A gzip body may have several members.
                    *decoder = Decompress::new_gzip(15);
                }
                Some(moved)
            }
            Self::Brotli(state) => {
                let (mut read, mut written) = (0, 0);
                let (unread, room) = (&mut input.len(), &mut output.len());
                let result = BrotliDecompressStream(
                    unread,
                    &mut read,
                    input,
                    room,
                    &mut written,
                    output,
                    &mut 0,
                    state,
                );
                (!matches!(result, BrotliResult::ResultFailure)).then_some((read, written))
            }
            Self::Zstd(decoder) => decoder
                .run_on_buffers(input, output)
                .ok()
                .map(|status| (status.bytes_read, status.bytes_written)),
        }
    }
}
