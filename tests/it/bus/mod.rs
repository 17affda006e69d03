//! Tests: bus.
