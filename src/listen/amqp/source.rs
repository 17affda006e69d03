//! What a receiving link asks of its source, as a subscription of the broker's.

use super::destination::{Capabilities, unsupported};
use super::faults;
use super::protocol::{Attach, Condition, Fault, Filter, SettleMode};
use crate::broker::options::{
    self, AckMode, Acknowledging, DEFAULT_DELIVERIES, MAX_WINDOW, Membership, Options, Role,
};
use crate::broker::{Definition, Refusal, Selector, is_queue};
use crate::subject;

pub struct Source {
    /// The link's address as a pattern or a `$SUB` string.
    pub label: String,
    pub pattern: String,
    /// `None` for a plain subscription.
    pub options: Option<Options>,
    /// For a subscription that is not stored. The broker applies that of any other.
    pub selector: Option<Selector>,
    pub is_jms: bool,
    pub settle_mode: SettleMode,
    /// The durable that the client deletes by closing the link.
    pub durable: Option<String>,
}

fn invalid(text: &str) -> Fault {
    Fault::new(Condition::InvalidField, text)
}

impl Source {
    /// `address` stands for the source's own, which may have been made up.
    pub fn read(
        attach: &Attach,
        address: &[u8],
        capabilities: Capabilities,
        client_id: &[u8],
    ) -> Result<Self, Fault> {
        let label = subject::text(&capabilities.subject(address)).into_owned();
        let (options, pattern) = match label.as_bytes().starts_with(options::PREFIX) {
            true => Options::parse(&label[options::PREFIX.len()..])
                .map(|(options, pattern)| (Some(options), pattern))
                .map_err(Refusal::BadRequest)?,
            false => (None, &*label),
        };
        let takes_acknowledgements = options.as_ref().is_some_and(|options| options.ack.is_some());
        if takes_acknowledgements && attach.settle_mode == SettleMode::Settled {
            return Err(invalid(
                "ack, window and durable need a link that takes unsettled messages",
            ));
        }
        let mut source = Self {
            pattern: pattern.into(),
            label,
            options,

            selector: selector_of(attach, capabilities, client_id)?,
            is_jms: capabilities.kind.is_some(),
            settle_mode: attach.settle_mode,
            durable: None,
        };
        if source.is_queue() {
            source.consume_queue(attach, capabilities)?;
        } else if attach.source.is_durable() || capabilities.shared {
            source.name_subscription(attach, capabilities, client_id)?;
        }
        source.place_selector()?;
        Ok(source)
    }

    /// The durable of this name, as it is.
    pub fn resume(
        name: String,
        durable: Definition,
        shared: bool,
        settle_mode: SettleMode,
    ) -> Result<Self, Fault> {
        let selector = durable.selector.as_deref().map(Selector::parse).transpose();
        let selector = selector.map_err(Refusal::BadRequest)?;
        let mut source = Self {
            label: durable.pattern.clone(),
            pattern: durable.pattern,
            options: None,

            selector: None,
            is_jms: true,
            settle_mode,
            durable: None,
        };
        let options = source.stored_options();
        options.durable = Some(name);
        options.membership = Membership {
            role: if shared { Role::Shares } else { Role::Alone },
            resume: true,
            selector,
            max_deliveries: Some(DEFAULT_DELIVERIES),
            ..Membership::default()
        };
        Ok(source)
    }

    /// Whether the address asks for events among the messages.
    pub fn wants_events(&self) -> bool {
        self.label.as_bytes().starts_with(options::PREFIX)
    }

    fn is_queue(&self) -> bool {
        is_queue(self.pattern.as_bytes())
    }

    /// Whether its messages are in the journal, so that the broker can deliver them again.
    pub fn is_stored(&self) -> bool {
        self.is_queue() || self.options.as_ref().is_some_and(|options| options.durable.is_some())
    }

    /// The options of a stored subscription. The link's credit paces it, so its window is the widest.
    fn stored_options(&mut self) -> &mut Options {
        let options = self.options.get_or_insert_default();
        options.ack.get_or_insert(Acknowledging {
            mode: AckMode::Each,
            messages: MAX_WINDOW,
            payload_bytes: u64::MAX,
        });
        options
    }

    fn consume_queue(&mut self, attach: &Attach, capabilities: Capabilities) -> Result<(), Fault> {
        if capabilities.shared || attach.source.filters().any(|filter| filter == Filter::NoLocal) {
            return Err(invalid("no-local and shared subscriptions are for topics, not queues"));
        }
        let subject = self.pattern.clone();
        if !subject::is_literal(subject.as_bytes()) {
            return Err(faults::for_link(Refusal::BadSubject, self.is_jms));
        }
        let options = self.stored_options();
        // A `$SUB` address has been read as a queue's already.
        if options.durable.is_none() {
            options.consume_queue(&subject).map_err(Refusal::BadRequest)?;
        }
        if attach.source.copies() {
            options.membership.role = Role::Browses;
        }
        Ok(())
    }

    fn name_subscription(
        &mut self,
        attach: &Attach,
        capabilities: Capabilities,
        client_id: &[u8],
    ) -> Result<(), Fault> {
        let is_named_by_address = self.is_stored();
        let is_jms = self.is_jms;
        let membership = &mut self.stored_options().membership;
        if capabilities.shared {
            membership.role = Role::Shares;
        }
        if is_named_by_address {
            return Ok(());
        }
        let is_durable = attach.source.is_durable();
        membership.temporary = !is_durable;
        membership.redefines = is_jms;
        if is_jms && !capabilities.shared {
            membership.role = Role::Alone;
        }
        let name = subscription_name(attach.name, (!capabilities.global).then_some(client_id))?;
        self.durable = is_durable.then(|| name.clone());
        let options = self.stored_options();
        // JMS lets a durable and a shared subscription have one name.
        options.durable = Some(if is_durable { name } else { name + "|" });
        if options.images.is_some() || options.conflate.is_some() || options.view.is_some() {
            return Err(invalid(
                "a durable or shared subscription cannot go with images, conflation or where",
            ));
        }
        Ok(())
    }

    /// The broker filters what it stores, and the link the rest.
    fn place_selector(&mut self) -> Result<(), Fault> {
        let is_stored = self.is_stored();
        let Some(options) = &mut self.options else { return Ok(()) };
        if (options.images.is_some() || options.conflate.is_some()) && self.selector.is_some() {
            return Err(invalid(
                "a filter cannot go with images or conflation: use the option where",
            ));
        }
        if is_stored {
            options.membership.selector = self.selector.take();
        }
        if self.is_jms && options.durable.is_some() {
            options.membership.max_deliveries.get_or_insert(DEFAULT_DELIVERIES);
        }
        Ok(())
    }
}

/// All of a source's filters as one selector.
fn selector_of(
    attach: &Attach,
    capabilities: Capabilities,
    client_id: &[u8],
) -> Result<Option<Selector>, Fault> {
    let parse = |text: &str| Selector::parse(text).map_err(Refusal::BadRequest);
    let mut conditions = Vec::new();
    for filter in attach.source.filters() {
        match filter {
            Filter::Selector(text) if text.trim_ascii().is_empty() => {}
            Filter::Selector(text) => {
                let text = str::from_utf8(text).map_err(|_| invalid("a selector must be text"))?;
                conditions.push(parse(text)?);
            }
            // Only the messages of JMS links say which connection sent them.
            Filter::NoLocal if capabilities.kind.is_some() => {
                let own = String::from_utf8_lossy(client_id).replace('\'', "''");
                conditions
                    .push(parse(&format!("JMSXClientID IS NULL OR JMSXClientID <> '{own}'"))?);
            }
            Filter::NoLocal => {
                return Err(Fault::new(Condition::NotImplemented, "no-local needs a JMS link"));
            }
            Filter::Unknown(key) => return Err(unsupported("filter", key)),
        }
    }
    if conditions.len() < 2 {
        return Ok(conditions.pop());
    }
    // A durable is known by its selector's text, and a map's order may differ from link to link.
    let mut texts: Vec<_> = conditions.iter().map(|each| format!("({})", each.text())).collect();
    texts.sort();
    Ok(Some(parse(&texts.join(" AND "))?))
}

/// The durable that a link's name stands for: `CLIENT|NAME`, or `|NAME` with no client id. What
/// follows a `|` in the link's name only tells the links of one subscription apart.
pub fn subscription_name(link_name: &[u8], client_id: Option<&[u8]>) -> Result<String, Fault> {
    let name = link_name.split(|&byte| byte == b'|').next().filter(|name| !name.is_empty());
    let name = name.ok_or_else(|| invalid("a subscription's link must have a name"))?;
    String::from_utf8([client_id.unwrap_or_default(), b"|", name].concat())
        .map_err(|_| invalid("a subscription's name must be text"))
}
