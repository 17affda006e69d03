//! Tests: durable.
