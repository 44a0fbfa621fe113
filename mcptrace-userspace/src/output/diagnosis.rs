//! A diagnosis, for people.
