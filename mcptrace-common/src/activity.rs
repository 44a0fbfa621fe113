//! The events of `--activity` and `diagnose`.
