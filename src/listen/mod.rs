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

/// Text that nobody can guess, and that may stand in a subject or a URL.
fn random_token() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has random numbers");
    format!("{:032x}", u128::from_ne_bytes(bytes))
}
