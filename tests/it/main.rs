//! Tests of the real binary with real clients, in one program so that it links once.

mod access;
mod amqp;
mod audit;
mod bus;
mod cache;
mod cli;
mod clients;
mod config;
mod durable;
mod flow;
mod harm;
mod history;
mod http;
mod jms;
mod nats;
mod openmama;
mod support;
mod views;
