//! Persistent messages and the durable subscriptions that want them.
