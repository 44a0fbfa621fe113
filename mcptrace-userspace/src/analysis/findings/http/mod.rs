//! The rules on HTTP: refused requests, authorisation, and event streams.

mod authorization;
mod exchange;
mod explain;
mod refusals;
mod streams;

pub use authorization::Authorization;
pub use refusals::Refusals;
pub use streams::Streams;
