//! A seeded simulation of the whole broker.
