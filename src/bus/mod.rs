//! The link to a NATS cluster.
