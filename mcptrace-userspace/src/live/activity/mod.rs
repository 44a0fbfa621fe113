//! Files, programs, connections and slow calls, for `--activity` and `diagnose`.
