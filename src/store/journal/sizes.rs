//! How much a durable has waiting. Only its messages are counted, so their bytes are an estimate.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Arrears {
    /// Those that have been sent and not acknowledged too.
    pub messages: u64,
    pub bytes: u64,
}

/// The mean size of a sample of messages.
#[derive(Clone, Copy, Debug, Default)]
pub struct MeanSize {
    messages: u64,
    bytes: u64,
}

impl MeanSize {
    #[inline]
    pub fn add(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes as u64;
    }

    pub fn is_unknown(&self) -> bool {
        self.messages == 0
    }

    pub fn weigh(&self, messages: u64) -> Arrears {
        Arrears { messages, bytes: messages.saturating_mul(self.bytes / self.messages.max(1)) }
    }
}
