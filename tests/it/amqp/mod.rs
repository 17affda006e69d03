//! Tests: amqp.
