//! The AMQP 1.0 listener.
