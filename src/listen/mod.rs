//! The listeners. They translate between a protocol and the broker, and decide nothing.

pub mod amqp;
mod buffer;
mod descriptors;
pub mod http;
mod mama;
pub mod nats;
mod output;
pub mod socket;
pub mod tls;
