//! From a client's first byte to its `open`: the protocol header, and SASL if it wants that.

use super::frame::{self, Frame, Open, Performative, put_performative};
use super::{Condition, Fault};
use crate::market::binary::amqp::{Put, Reader};

const AMQP_HEADER: [u8; 8] = *b"AMQP\0\x01\0\0";
const SASL_HEADER: [u8; 8] = *b"AMQP\x03\x01\0\0";
/// What a client that has not logged in can make the broker hold.
const MAX_FRAME_SIZE: u32 = 16 * 1024;

#[derive(Clone, Copy, Default, PartialEq)]
enum Awaiting {
    #[default]
    FirstHeader,
    SaslInit,
    HeaderAfterSasl,
    Open,
}

#[derive(Default)]
pub struct Handshake {
    awaiting: Awaiting,
}

pub enum Step<'a> {
    NeedMore,
    /// A user and a password, or nobody. Answer with [`Handshake::admit`] or [`Handshake::refuse`].
    Login(Option<(&'a str, &'a str)>),
    Open(Open<'a>),
}

impl Handshake {
    pub fn step<'a>(&mut self, input: &mut &'a [u8], out: &mut Vec<u8>) -> Result<Step<'a>, Fault> {
        loop {
            if matches!(self.awaiting, Awaiting::FirstHeader | Awaiting::HeaderAfterSasl) {
                let Some(header) = input.split_off(..AMQP_HEADER.len()) else {
                    return Ok(Step::NeedMore);
                };
                if header == SASL_HEADER && self.awaiting == Awaiting::FirstHeader {
                    out.extend(SASL_HEADER);
                    put_performative(
                        out,
                        0,
                        frame::SASL_MECHANISMS,
                        &[Put::Symbols(&["PLAIN", "ANONYMOUS"])],
                    );
                    self.awaiting = Awaiting::SaslInit;
                    continue;
                }
                out.extend(AMQP_HEADER);
                if header != AMQP_HEADER {
                    return Err(Fault::new(
                        Condition::Framing,
                        "the client does not speak AMQP 1.0",
                    ));
                }
                if std::mem::replace(&mut self.awaiting, Awaiting::Open) == Awaiting::FirstHeader {
                    return Ok(Step::Login(None));
                }
            }
            let Some(frame) = Frame::take(input, MAX_FRAME_SIZE)? else {
                return Ok(Step::NeedMore);
            };
            if self.awaiting == Awaiting::SaslInit {
                return credentials(frame.body).map(Step::Login);
            }
            if !frame.body.is_empty() {
                return match Performative::read(frame.body)? {
                    Performative::Open(open) => Ok(Step::Open(open)),
                    _ => Err(Fault::new(Condition::IllegalState, "the first frame must be open")),
                };
            }
        }
    }

    pub fn admit(&mut self, out: &mut Vec<u8>) {
        if self.awaiting == Awaiting::SaslInit {
            put_performative(out, 0, frame::SASL_OUTCOME, &[Put::Ubyte(0)]);
            self.awaiting = Awaiting::HeaderAfterSasl;
        }
    }

    /// Says no in whatever way the client can understand at this point.
    pub fn refuse(&self, fault: &Fault, out: &mut Vec<u8>) {
        match self.awaiting {
            Awaiting::FirstHeader | Awaiting::HeaderAfterSasl => {}
            Awaiting::SaslInit => {
                let (bad_credentials, passing_trouble) = (1, 4);
                let code = if fault.condition == Condition::ResourceLimit {
                    passing_trouble
                } else {
                    bad_credentials
                };
                put_performative(out, 0, frame::SASL_OUTCOME, &[Put::Ubyte(code)]);
            }
            Awaiting::Open => {
                // Only an open connection can be closed with a reason.
                put_performative(out, 0, frame::OPEN, &[Put::String(b"tickwell")]);
                put_performative(
                    out,
                    0,
                    frame::CLOSE,
                    &[Put::Composite(frame::ERROR, &fault.fields())],
                );
            }
        }
    }
}

fn credentials(body: &[u8]) -> Result<Option<(&str, &str)>, Fault> {
    let (descriptor, list) = Reader(body).composite()?;
    let [mechanism, response] = list.fields()?;
    let response =
        response.bytes().and_then(|bytes| str::from_utf8(bytes).ok()).unwrap_or_default();
    // PLAIN is: the identity to act as, the user, the password.
    let plain = response.split_once('\0').and_then(|(_, rest)| rest.split_once('\0'));
    match (descriptor, mechanism.bytes(), plain) {
        (frame::SASL_INIT, Some(b"ANONYMOUS"), _) => Ok(None),
        (frame::SASL_INIT, Some(b"PLAIN"), Some(login)) => Ok(Some(login)),
        _ => Err(Fault::new(
            Condition::Unauthorized,
            "SASL must be ANONYMOUS, or PLAIN with an initial response",
        )),
    }
}
