//! From a connection's first byte to its user.

use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::End;
use super::connect::{Claim, Options};
use super::info::Greeting;
use super::input::Input;
use super::parse::{Command, ParseError, Parsed, parse};
use crate::broker::Account;
use crate::listen::socket::Context;

pub struct LoggedIn {
    pub account: Arc<Account>,
    pub options: Options,
    /// A client that needs no login may leave its CONNECT out.
    pub sent_connect: bool,
}

/// Takes the CONNECT. `account` is the user of a stream that has logged in already.
pub async fn log_in(
    input: &mut Input<impl AsyncRead + Unpin>,
    writer: &mut (impl AsyncWrite + Unpin),
    account: Option<Arc<Account>>,
    greeting: &Greeting,
    context: &Context,
) -> Result<LoggedIn, End> {
    let broker = &context.broker;
    let is_welcome = account.is_some() || !broker.requires_login();
    if is_welcome {
        let first = context.within_login_time(first_line(input)).await;
        first.ok_or(End::LoginTimeout)??;
        answer_pings(input, writer).await?;
    }
    let login = async {
        let mut options = Options::default();
        let claim = read_connect(input, &mut options).await?;
        let sent_connect = claim.is_some();
        let claim = claim.unwrap_or_default();
        let account = match account {
            Some(account) => account,
            None => {
                let credentials = claim.credentials(&greeting.nonce);
                broker.authenticate(credentials, &greeting.peer.to_string()).await?
            }
        };
        Ok(LoggedIn { account, options, sent_connect })
    };
    context.within_login_time(login).await.unwrap_or(Err(End::LoginTimeout))
}

async fn first_line(input: &mut Input<impl AsyncRead + Unpin>) -> std::io::Result<()> {
    while let Ok(Parsed::Incomplete(needed)) = parse(input.unused(), 0) {
        input.fill(needed).await?;
    }
    Ok(())
}

/// Returns at the start of the first command that needs a user. A client that could do without a
/// login may PING for as long as it likes before it says who it is.
async fn answer_pings(
    input: &mut Input<impl AsyncRead + Unpin>,
    writer: &mut (impl AsyncWrite + Unpin),
) -> Result<(), End> {
    let mut has_pinged = false;
    loop {
        match parse(input.unused(), 0) {
            Ok(Parsed::Command(Command::Ping, len)) => {
                input.advance(len);
                writer.write_all(b"PONG\r\n").await?;
                writer.flush().await?;
                has_pinged = true;
            }
            Ok(Parsed::Command(Command::Nothing, len)) => input.advance(len),
            Ok(Parsed::Incomplete(needed)) if has_pinged => input.fill(needed).await?,
            _ => return Ok(()),
        }
    }
}

/// `None` if the next command is no CONNECT.
async fn read_connect(
    input: &mut Input<impl AsyncRead + Unpin>,
    options: &mut Options,
) -> Result<Option<Claim>, End> {
    loop {
        match parse(input.unused(), 0) {
            Ok(Parsed::Incomplete(needed)) => input.fill(needed).await?,
            Ok(Parsed::Command(Command::Connect(json), len)) => {
                let claim = options.read(json)?;
                input.advance(len);
                return Ok(Some(claim));
            }
            Ok(_) | Err(ParseError::PayloadTooLarge) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
    }
}
