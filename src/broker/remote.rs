//! What the broker asks of a VPN's link to other nodes.

use std::sync::Arc;

use super::report::{Health, InstanceReport};
use super::{Account, Message, ReplyPath};

pub trait Remote: Send + Sync {
    /// Offers a local client's `$GET` or `$CACHE` request. Returns true if the link will see to the
    /// replies. It runs on a routing thread with the routes locked, so it may only queue the work.
    fn take_request(
        &self,
        request: &Message<'_>,
        account: &Arc<Account>,
        reply: &ReplyPath,
    ) -> bool;

    fn health(&self) -> Health;

    /// Every instance that is known, this node's included.
    fn instances(&self) -> Vec<InstanceReport>;
}
