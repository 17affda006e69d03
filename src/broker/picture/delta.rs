//! Updates of one subject, merged into one.

use std::sync::Arc;

use crate::cache::{Decoded, Image};
use crate::market::Encoding;
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::header::{MsgType, Stamp};
use crate::market::merge::merge_into;
use crate::market::view::{self, Net, View};

/// Bytes in one merged delta, which grows only if the field names keep changing.
const MAX_DELTA_LEN: usize = 1 << 20;

/// Several updates merged into one.
pub struct Delta {
    fields: Vec<u8>,
    pub headers: Vec<u8>,
    stamp: Stamp,
    /// How far they moved the sequence on.
    count: u32,
    encoding: Encoding,
    dictionary: Arc<Dictionary>,
    /// For a view, this holds them in place of `fields`, `stamp` and `count`.
    net: Option<Box<Net>>,
}

/// An update to merge into a [`Delta`].
pub struct Update<'a> {
    pub decoded: &'a Decoded<'a>,
    pub headers: &'a [u8],
    pub dictionary: &'a Arc<Dictionary>,
    pub repeats: bool,
    pub merge_submessages: bool,
    pub viewed: Option<ViewedUpdate<'a>>,
}

/// An update as a view shows it, and the image that it was merged into.
pub struct ViewedUpdate<'a> {
    pub update: &'a view::Update,
    pub view: &'a View,
    pub image: &'a Image,
}

impl Delta {
    pub fn new(first: &Update<'_>) -> Self {
        let mut delta = Self {
            fields: Vec::new(),
            headers: Vec::new(),
            stamp: Stamp::default(),
            count: 0,
            encoding: first.decoded.encoding,
            dictionary: first.dictionary.clone(),
            net: None,
        };
        if first.viewed.is_some() {
            delta.merge(first);
        } else {
            delta.fields = first.decoded.fields.as_bytes().to_vec();
            delta.note(first);
        }
        delta
    }

    pub fn merge(&mut self, update: &Update<'_>) {
        if let Some(viewed) = &update.viewed {
            return self.net.get_or_insert_default().merge(viewed.update, update.dictionary);
        }
        let delta = update.decoded.fields.clone();
        merge_into(&mut self.fields, delta, update.merge_submessages, &self.dictionary);
        self.note(update);
    }

    fn note(&mut self, update: &Update<'_>) {
        let header = &update.decoded.header;
        update.headers.clone_into(&mut self.headers);
        if self.stamp.msg_type != Some(MsgType::TRADE) {
            self.stamp.msg_type = header.msg_type;
        }
        if !update.repeats {
            self.count = self.count.saturating_add(header.count);
        }
        if !update.repeats || header.seq.is_some_and(|seq| seq != 0) {
            self.stamp.seq = header.seq.or(self.stamp.seq);
        }
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        let net = self.net.as_ref().map_or(0, |net| size_of::<Net>() + net.bytes());
        size_of::<Self>() + self.fields.capacity() + self.headers.capacity() + net
    }

    /// Whether a view's image, now that `last` has been merged, is the smaller message.
    pub fn exceeds_image(&mut self, last: &Update<'_>) -> bool {
        let Some((net, viewed)) = self.net.as_mut().zip(last.viewed.as_ref()) else { return false };
        net.exceeds_image(viewed.view, &viewed.image.stored(), self.encoding, &self.dictionary)
    }

    pub fn is_full(&self) -> bool {
        self.fields.len() > MAX_DELTA_LEN
    }

    pub fn encode(&mut self, format: Option<Encoding>) -> Vec<u8> {
        let (mut packed, mut payload) = (Vec::new(), Vec::new());
        let count = Some(self.count).filter(|&count| count > 1);
        match &mut self.net {
            Some(net) => net.write(&mut packed),
            None => Stamp { count, ..self.stamp }.apply(Fields::new(&self.fields), &mut packed),
        }
        format.unwrap_or(self.encoding).encode(
            Fields::new(&packed),
            &self.dictionary,
            &mut payload,
        );
        payload
    }
}
