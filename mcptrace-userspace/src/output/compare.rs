//! A comparison, for people.
