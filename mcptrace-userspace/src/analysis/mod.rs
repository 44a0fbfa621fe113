//! Functions over records. Each returns a result that serialises, for the command line and the MCP server alike.

pub mod compare;
pub mod diagnosis;
pub mod envelope;
pub mod inputs;
pub mod secrets;
