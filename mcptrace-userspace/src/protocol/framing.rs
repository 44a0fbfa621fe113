//! Bytes to messages on a stream.
