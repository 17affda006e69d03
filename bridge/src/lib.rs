//! OpenMAMA's middleware bridge to a Tickwell broker, which programs choose with `-m tickwell`.
//!
//! It is a NATS client that carries OpenMAMA's messages unread. The broker turns its cache into
//! images, statuses and recaps, by the same code as for the stock bridge. What is left here is to keep
//! a connection, to tell subscriptions when there is none, and to ask for them again afterwards.
//!
//! | Module | Job |
//! |---|---|
//! | `exports` | The functions that OpenMAMA calls |
//! | `connection`, `dial` | A transport's thread: it reads, writes and reconnects |
//! | `transport` | The links of one transport |
//! | `link` | One queue's subscriptions, and the messages that wait for it |
//! | `subscriber` | Calling one subscription back |
//! | `outbox`, `wire` | What waits to be written, and its form |
//! | `host`, `settings` | The functions of OpenMAMA that the bridge calls, and its properties |
//!
//! Imports point down that list.

mod connection;
mod dial;
mod exports;
mod host;
mod link;
mod outbox;
mod settings;
mod subscriber;
mod transport;
mod wire;
