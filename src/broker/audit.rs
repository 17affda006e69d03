//! The account of who got what: the lines of the audit file, and the meters of subscriptions.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::outbox::Session;
use super::router::Subscription;
use crate::clock::{self, Micros};
use crate::store::audit::AuditFile;
use crate::{moment, subject};

/// Of each line.
pub const FORMAT: u64 = 1;

/// One VPN's way into the node's audit file.
#[derive(Clone)]
pub struct Audit {
    pub file: Arc<AuditFile>,
    pub node: String,
    pub vpn: String,
}

impl Audit {
    /// `detail` is a JSON object.
    pub fn write(&self, event: &str, user: &str, detail: Value) {
        let time = moment::text(clock::micros());
        let mut line = json!({"time": time, "event": event, "user": user});
        if let (Some(line), Value::Object(detail)) = (line.as_object_mut(), detail) {
            line.extend(detail);
        }
        line["node"] = self.node.as_str().into();
        line["vpn"] = self.vpn.as_str().into();
        line["format"] = FORMAT.into();
        self.file.add(line.to_string().as_bytes());
    }
}

struct Meter {
    subscription: Arc<Subscription>,
    /// The session, if the subscription has it to itself. That counts what it really delivers.
    session: Option<Session>,
    number: u64,
    /// Deliveries that earlier lines have told of.
    counted: u64,
}

impl Meter {
    fn delivered(&self) -> u64 {
        self.session
            .as_ref()
            .map_or_else(|| self.subscription.delivered(), Session::messages_delivered)
    }
}

/// One connection's part in the audit file. Its lock comes before its outbox's.
pub struct Ledger {
    audit: Audit,
    user: String,
    connection: u64,
    meters: Mutex<Meters>,
}

#[derive(Default)]
struct Meters {
    /// By the address of the subscription.
    all: HashMap<usize, Meter>,
    made: u64,
}

fn key_of(subscription: &Arc<Subscription>) -> usize {
    Arc::as_ptr(subscription).addr()
}

impl Ledger {
    pub fn new(audit: Audit, user: &str, connection: u64) -> Self {
        Self { audit, user: user.into(), connection, meters: Mutex::default() }
    }

    pub fn file(&self) -> &AuditFile {
        &self.audit.file
    }

    pub fn write(&self, event: &str, mut detail: Value) {
        detail["connection"] = self.connection.into();
        self.audit.write(event, &self.user, detail);
    }

    /// `options` are as the client wrote them, before the pattern.
    pub fn subscribe(
        &self,
        subscription: &Arc<Subscription>,
        session: Option<Session>,
        options: &str,
    ) {
        let mut meters = self.meters.lock();
        meters.made += 1;
        let number = meters.made;
        let mut detail =
            json!({"subject": subject::text(&subscription.pattern), "subscription": number});
        if !options.is_empty() {
            detail["options"] = options.into();
        }
        self.write("subscribe", detail);
        meters.all.insert(
            key_of(subscription),
            Meter { subscription: subscription.clone(), session, number, counted: 0 },
        );
    }

    /// Its session must not have been removed yet.
    pub fn unsubscribe(&self, subscription: &Arc<Subscription>) {
        if let Some(mut meter) = self.meters.lock().all.remove(&key_of(subscription)) {
            self.write_count("unsubscribe", &mut meter, json!({}));
        }
    }

    /// Tells what each subscription has delivered in the hour that ends at `until`, if anything.
    pub fn tally(&self, until: Micros) {
        for meter in
            self.meters.lock().all.values_mut().filter(|meter| meter.delivered() > meter.counted)
        {
            self.write_count("tally", meter, json!({"until": moment::text(until)}));
        }
    }

    /// Ends every subscription, in the order in which they were made. The sessions must still be there.
    pub fn log_out(&self) {
        let mut meters = Vec::from_iter(std::mem::take(&mut self.meters.lock().all).into_values());
        meters.sort_unstable_by_key(|meter| meter.number);
        meters.iter_mut().for_each(|meter| self.write_count("unsubscribe", meter, json!({})));
        self.write("logout", json!({}));
    }

    fn write_count(&self, event: &str, meter: &mut Meter, mut detail: Value) {
        let delivered = meter.delivered();
        detail["subject"] = subject::text(&meter.subscription.pattern).into();
        detail["delivered"] = delivered.into();
        if meter.counted > 0 {
            detail["counted"] = meter.counted.into();
        }
        detail["subscription"] = meter.number.into();
        meter.counted = delivered;
        self.write(event, detail);
    }
}
