//! Settings from files and flags.
