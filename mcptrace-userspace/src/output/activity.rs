//! Activity as lines under the calls that caused it.
