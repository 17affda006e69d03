//! From a client's first byte to its `open`: the protocol header, and SASL if it wants that.

use super::frame::{self, Frame, Open, Performative, put_performative};
use super::types::{Condition, Fault, descriptor};
use crate::market::binary::amqp::{Item, Put, Reader};

const AMQP_HEADER: [u8; 8] = *b"AMQP\0\x01\0\0";
const SASL_HEADER: [u8; 8] = *b"AMQP\x03\x01\0\0";
/// What a client that has not logged in can make the broker hold.
const MAX_FRAME_SIZE: u32 = 16 * 1024;

#[derive(Clone, Copy, Default, PartialEq)]
enum Awaiting {
    #[default]
    FirstHeader,
    SaslInit,
    /// The client chose PLAIN, and left its credentials for later.
    SaslResponse,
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
            if self.is_in_sasl() {
                match self.on_sasl(frame.body, out)? {
                    Step::NeedMore => continue,
                    login => return Ok(login),
                }
            }
            if !frame.body.is_empty() {
                return match Performative::read(frame.body)? {
                    Performative::Open(open) => Ok(Step::Open(open)),
                    _ => Err(Fault::new(Condition::IllegalState, "the first frame must be open")),
                };
            }
        }
    }

    fn is_in_sasl(&self) -> bool {
        matches!(self.awaiting, Awaiting::SaslInit | Awaiting::SaslResponse)
    }

    fn on_sasl<'a>(&mut self, body: &'a [u8], out: &mut Vec<u8>) -> Result<Step<'a>, Fault> {
        let refusal = || Fault::new(Condition::Unauthorized, "SASL must be ANONYMOUS or PLAIN");
        let (descriptor, list) = Reader(body).composite()?;
        let [first, second] = list.fields()?.map(Item::bytes);
        let response = match (self.awaiting, descriptor, first, second) {
            (Awaiting::SaslInit, frame::SASL_INIT, Some(b"ANONYMOUS"), _) => {
                return Ok(Step::Login(None));
            }
            (Awaiting::SaslInit, frame::SASL_INIT, Some(b"PLAIN"), None | Some([])) => {
                put_performative(out, 0, frame::SASL_CHALLENGE, &[Put::Binary(&[])]);
                self.awaiting = Awaiting::SaslResponse;
                return Ok(Step::NeedMore);
            }
            (Awaiting::SaslInit, frame::SASL_INIT, Some(b"PLAIN"), Some(response))
            | (Awaiting::SaslResponse, frame::SASL_RESPONSE, Some(response), _) => response,
            _ => return Err(refusal()),
        };
        // PLAIN is: the identity to act as, the user, the password.
        let response = str::from_utf8(response).unwrap_or_default();
        let login = response.split_once('\0').and_then(|(_, rest)| rest.split_once('\0'));
        Ok(Step::Login(Some(login.ok_or_else(refusal)?)))
    }

    pub fn admit(&mut self, out: &mut Vec<u8>) {
        if self.is_in_sasl() {
            put_performative(out, 0, frame::SASL_OUTCOME, &[Put::Ubyte(0)]);
            self.awaiting = Awaiting::HeaderAfterSasl;
        }
    }

    /// Says no in whatever way the client can understand at this point.
    pub fn refuse(&self, fault: &Fault, out: &mut Vec<u8>) {
        match self.awaiting {
            Awaiting::FirstHeader | Awaiting::HeaderAfterSasl => {}
            Awaiting::SaslInit | Awaiting::SaslResponse => {
                let (bad_credentials, passing_trouble) = (1, 4);
                let code = if fault.condition == Condition::ResourceLimit {
                    passing_trouble
                } else {
                    bad_credentials
                };
                put_performative(out, 0, frame::SASL_OUTCOME, &[Put::Ubyte(code)]);
            }
            Awaiting::Open => refuse_open(fault, out),
        }
    }
}

/// Only an open connection can be closed with a reason. Its `open` says that the close follows.
fn refuse_open(fault: &Fault, out: &mut Vec<u8>) {
    let mut open = [Put::Null; 10];
    open[0] = Put::String(b"tickwell");
    open[9] = Put::Map(&[Put::Symbol("amqp:connection-establishment-failed"), Put::Bool(true)]);
    put_performative(out, 0, frame::OPEN, &open);
    // The container's name is the only field of an `open` that can be invalid.
    let info = match fault.condition {
        Condition::InvalidField => {
            Put::Map(&[Put::Symbol("invalid-field"), Put::Symbol("container-id")])
        }
        _ => Put::Null,
    };
    let [condition, description] = fault.fields();
    let error = [condition, description, info];
    put_performative(out, 0, frame::CLOSE, &[Put::Composite(descriptor::ERROR, &error)]);
}
