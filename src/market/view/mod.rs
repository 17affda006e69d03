//! Views: the subjects, fields and levels that a subscriber wants, in one spelling.
//!
//! A [`View`] says what is wanted, and writes an image so. A [`Lens`] turns each change of an image
//! into what those who hold that view of it must be sent. A [`Net`] merges such updates.

mod depth;
mod filter;
mod lens;
mod level;
mod net;
mod scope;
#[cfg(test)]
mod tests;
mod transition;
mod update;

pub use filter::Readings;
pub use lens::{Lens, Shown};
pub use net::Net;
pub use scope::View;
pub use transition::{Cause, Stored, Transition};
pub use update::Update;
