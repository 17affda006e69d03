//! Tests: nats.
