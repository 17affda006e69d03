//! A connection's outbox: its sessions, and everything that happens when its subscriber is slow.
//!
//! Publishers add to it, the connection's writer pulls from it, and the spill thread moves its
//! overflow to disk and back. One lock guards it all, so a session is plain data and costs little.
//! A cache shard's lock may be held while taking an outbox's, never the other way round.

mod disk;
mod driver;
mod feed;
mod handle;
mod inlet;
mod pull;
mod refill;
mod replaying;
mod session;
mod sessions;
mod share;
mod subscriber;
mod turns;
mod window;

pub use self::driver::{Closed, Outbox, SlowBacklog, Touched};
pub use self::handle::Session;
pub use self::pull::{Delivery, DeliveryKind};
pub use self::replaying::Room;
pub use self::session::{SessionKey, SessionState, Terms, Upstream};
pub use self::sessions::{Gauges, Publisher};
pub use self::subscriber::Subscriber;
pub use self::window::Ack;
