//! The message annotations in which a JMS client says what AMQP has no field for.

/// These three are signed bytes.
pub const MESSAGE_TYPE: &str = "x-opt-jms-msg-type";
pub const DESTINATION: &str = "x-opt-jms-dest";
pub const REPLY_TO: &str = "x-opt-jms-reply-to";

/// Milliseconds since the Unix epoch.
pub const DELIVERY_TIME: &str = "x-opt-delivery-time";
/// Milliseconds from now.
pub const DELIVERY_DELAY: &str = "x-opt-delivery-delay";
