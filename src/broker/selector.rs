//! JMS message selectors (JMS 2.0, 3.8.1), which test a message's header fields and properties.
//!
//! A JMS message has typed properties. Any other has its headers, as strings named with `_` for `-`.

use std::sync::Arc;

use super::headers;
use super::original::{self, Original};
use super::record::Message;
use crate::market::binary::amqp::{Item, code};
use crate::market::expression::{Dialect, Expression, Numeric, Scalar};

const DEFAULT_PRIORITY: i64 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector(Arc<Expression>);

impl Selector {
    /// The error is for the subscriber, and gives the place.
    pub fn parse(text: &str) -> Result<Self, String> {
        match Expression::parse(text, Dialect::Jms) {
            Ok(expression) => Ok(Self(Arc::new(expression))),
            Err(error) => Err(format!("bad selector: {error}")),
        }
    }

    pub fn text(&self) -> &str {
        self.0.text()
    }

    pub fn matches(&self, message: &Message<'_>) -> bool {
        let mut buffer = Vec::new();
        let original = Original::find(message.headers, &mut buffer);
        let mut view =
            View { block: message.headers, original, message_id: None, correlation_id: None };
        for name in self.0.names() {
            match &**name {
                "JMSMessageID" => view.message_id = view.id(0, "Message-Id").map(with_id_prefix),
                "JMSCorrelationID" => view.correlation_id = view.id(5, "Correlation-Id"),
                _ => {}
            }
        }
        self.0.matches(|name| view.value_of(name))
    }
}

/// A message as a JMS program would see it.
struct View<'a> {
    block: &'a [u8],
    original: Option<Original<'a>>,
    /// These two are made only if the selector names them.
    message_id: Option<String>,
    correlation_id: Option<String>,
}

impl<'a> View<'a> {
    fn value_of(&self, name: &str) -> Scalar<'_> {
        let or = |item: Item<'a>, default: i64| match item.is_null() {
            true => Scalar::Number(default.into()),
            false => scalar_of(item),
        };
        match name {
            "JMSDeliveryMode" => {
                let mode = headers::get(self.block, "Delivery-Mode");
                let is_persistent =
                    mode.is_some_and(|mode| mode.eq_ignore_ascii_case("persistent"));
                Scalar::Text(if is_persistent { b"PERSISTENT" } else { b"NON_PERSISTENT" })
            }
            "JMSPriority" => {
                or(self.original.map_or(Item::NULL, |o| field(o.header, 1)), DEFAULT_PRIORITY)
            }
            "JMSMessageID" => text(self.message_id.as_deref()),
            "JMSCorrelationID" => text(self.correlation_id.as_deref()),
            "JMSXClientID" => {
                self.original.map_or(Scalar::Null, |original| Scalar::Text(original.client_id))
            }
            "JMSXUserID" => self.standard(1).bytes().map_or(Scalar::Null, Scalar::Text),
            "JMSType" => scalar_of(self.standard(3)),
            "JMSExpiration" => or(self.standard(8), 0),
            "JMSTimestamp" => or(self.standard(9), 0),
            "JMSXGroupID" => scalar_of(self.standard(10)),
            "JMSXGroupSeq" => scalar_of(self.standard(11)),
            _ => self.property(name),
        }
    }

    /// A field of AMQP's properties section, by its place.
    fn standard(&self, place: usize) -> Item<'a> {
        self.original.map_or(Item::NULL, |original| field(original.properties, place))
    }

    fn property(&self, name: &str) -> Scalar<'a> {
        if let Some(original) = self.original.filter(|_| !original::is_reserved(name.as_bytes())) {
            let found = original.application_properties.get(name);
            return found.map_or(Scalar::Null, scalar_of);
        }
        let is_named = |header: &str| {
            header.len() == name.len() && original::property_name(header).as_deref() == Some(name)
        };
        text(
            headers::lines(self.block).find(|(header, _)| is_named(header)).map(|(_, value)| value),
        )
    }

    /// An id as text. One that is no string is spelt as the AMQP JMS mapping has it.
    fn id(&self, place: usize, header: &str) -> Option<String> {
        if self.original.is_none() {
            return headers::get(self.block, header).map(Into::into);
        }
        let id = self.standard(place);
        match id.code {
            code::UUID => {
                let hex = format!("{:032x}", u128::from_be_bytes(id.body.try_into().ok()?));
                let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &hex[range]);
                Some(format!("ID:AMQP_UUID:{}", groups.join("-")))
            }
            code::BINARY8 | code::BINARY32 => {
                let hex: String = id.body.iter().map(|byte| format!("{byte:02X}")).collect();
                Some(format!("ID:AMQP_BINARY:{hex}"))
            }
            _ => match id.unsigned() {
                Some(number) => Some(format!("ID:AMQP_ULONG:{number}")),
                None => id.bytes().map(|text| String::from_utf8_lossy(text).into()),
            },
        }
    }
}

fn with_id_prefix(id: String) -> String {
    if id.starts_with("ID:") { id } else { format!("ID:AMQP_NO_PREFIX:{id}") }
}

fn field(list: Item<'_>, place: usize) -> Item<'_> {
    list.elements().into_iter().flatten().flatten().nth(place).unwrap_or(Item::NULL)
}

fn text(value: Option<&str>) -> Scalar<'_> {
    value.map_or(Scalar::Null, |value| Scalar::Text(value.as_bytes()))
}

fn scalar_of(item: Item<'_>) -> Scalar<'_> {
    match item.code {
        code::NULL => Scalar::Null,
        code::STRING8 | code::STRING32 | code::SYMBOL8 | code::SYMBOL32 => Scalar::Text(item.body),
        code::FLOAT => Scalar::Number(Numeric::Float(f32::from_bits(item.bits() as u32).into())),
        code::DOUBLE => Scalar::Number(Numeric::Float(f64::from_bits(item.bits()))),
        code::TIMESTAMP => Scalar::Number((item.bits() as i64).into()),
        _ => (item.signed().map(|number| Scalar::Number(number.into())))
            .or(item.unsigned().map(|number| Scalar::Number(number.into())))
            .or(item.boolean().map(Scalar::Bool))
            .unwrap_or(Scalar::Other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::market::binary::amqp::{Put, Reader};

    fn selects(selector: &str, block: &[u8]) -> bool {
        Selector::parse(selector)
            .unwrap()
            .matches(&Message { headers: block, ..Message::default() })
    }

    #[test]
    fn a_jms_message_has_typed_properties_and_header_fields() {
        let mut bytes = Vec::new();
        Put::List(&[Put::Bool(true), Put::Ubyte(7)]).write(&mut bytes);
        Put::List(&[Put::Ulong(5), Put::Null, Put::Null, Put::String(b"order")]).write(&mut bytes);
        let entries = [
            ("size", Put::Int(7)),
            ("code", Put::String(b"7")),
            ("Tickwell_Cache", Put::String(b"ok")),
        ];
        let entries = entries.map(|(name, value)| [Put::String(name.as_bytes()), value]);
        Put::Map(entries.as_flattened()).write(&mut bytes);
        let mut reader = Reader(&bytes);
        let [header, properties, application_properties] = [(); 3].map(|()| reader.item().unwrap());
        let mut block = Vec::new();
        headers::append(&mut block, "Delivery-Mode", b"persistent");
        Original { header, properties, application_properties, ..Original::EMPTY }
            .append_to(&mut block);

        for holds in [
            "size / 2 = 3 AND code = '7'",
            "JMSPriority = 7 AND JMSType = 'order' AND JMSDeliveryMode = 'PERSISTENT'",
            "JMSMessageID = 'ID:AMQP_ULONG:5' AND JMSCorrelationID IS NULL AND JMSTimestamp = 0",
            "Tickwell_Cache IS NULL AND Size IS NULL",
        ] {
            assert!(selects(holds, &block), "{holds}");
        }
        assert!(!selects("code = 7", &block) && !selects("size = '7'", &block));
    }

    #[test]
    fn any_other_message_has_its_headers_as_strings() {
        let block = b"NATS/1.0\r\nDesk-Id: 7\r\nCorrelation-Id: c\r\nTickwell_Cache: ok\r\n\
            Tickwell-Reason: gap\r\nJms-Original: damaged\r\n\r\n";
        assert!(selects("Desk_Id = '7' AND JMSCorrelationID = 'c' AND JMSPriority = 4", block));
        assert!(selects("Tickwell_Reason = 'gap' AND Tickwell_Cache IS NULL", block));
        assert!(selects("JMSDeliveryMode = 'NON_PERSISTENT'", b""));
        assert!(!selects("Desk_Id = 7", block));
    }
}
