//! Functions over records.
