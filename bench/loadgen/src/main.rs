//! Loads a NATS server on loopback, and compares every delivery with what was published.
//!
//! A feed is a function from a message's number to its bytes, so a subscriber knows what must come
//! next, and when it was due. The first wrong, missing or repeated message ends the run with
//! status 1. Otherwise the last line of output is a JSON report.

mod cache;
mod feed;
mod options;
mod publisher;
mod relay;
mod run;
mod subscriber;
mod wire;

use clap::Parser;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Publishes a feed to a running server, and checks what its subscribers get
    Run(Box<options::Options>),
    /// Stands in for a server, and copies one publisher's bytes to the subscribers unparsed
    Relay,
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Run(options) => println!("{}", run::run(&options)?),
        Command::Relay => {
            let listener = std::net::TcpListener::bind((wire::HOST, 0))?;
            println!("relay on port {}", listener.local_addr()?.port());
            relay::serve(&listener)?;
        }
    }
    Ok(())
}
