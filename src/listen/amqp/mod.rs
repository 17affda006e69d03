//! The AMQP 1.0 listener.

mod protocol;
