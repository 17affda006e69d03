//! Why an image is suspect, and what clears each cause.

/// Why an image is suspect. The numbers are stored in files, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Gap = 1,
    SenderChanged = 2,
    StaleStatus = 3,
    NotApplied = 4,
    NoRoom = 5,
    Incomplete = 6,
    NoInitial = 7,
    Silence = 8,
    PublisherGone = 9,
    /// It was loaded after a clean shutdown.
    Restart = 10,
    PayloadVersion = 11,
    BusLoss = 12,
    PublisherSilent = 13,
    OlderImage = 14,
    PricePrecision = 15,
    Crossed = 16,
    /// It was loaded from a file that later messages may be missing from, numbered or not.
    Crash = 17,
    OrderUnknown = 18,
}

/// What ends a cause, besides a new image.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cure {
    NextNumber,
    Uncrossing,
    OnlyAnImage,
}

impl Reason {
    const NAMES: [(Self, &str); 18] = [
        (Self::Gap, "sequence-gap"),
        (Self::SenderChanged, "sender-changed"),
        (Self::StaleStatus, "stale-status"),
        (Self::NotApplied, "not-applied"),
        (Self::NoRoom, "cache-full"),
        (Self::Incomplete, "incomplete"),
        (Self::NoInitial, "no-initial"),
        (Self::Silence, "stale-after"),
        (Self::PublisherGone, "publisher-disconnected"),
        (Self::Restart, "restart"),
        (Self::PayloadVersion, "payload-version"),
        (Self::BusLoss, "bus-loss"),
        (Self::PublisherSilent, "publisher-silent"),
        (Self::OlderImage, "older-image"),
        (Self::PricePrecision, "price-precision"),
        (Self::Crossed, "crossed"),
        (Self::Crash, "restart"),
        (Self::OrderUnknown, "order-unknown"),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize - 1].1
    }

    pub fn from_number(number: u8) -> Option<Self> {
        Self::NAMES.get(usize::from(number).checked_sub(1)?).map(|&(reason, _)| reason)
    }

    fn cure(self) -> Cure {
        match self {
            Self::Restart | Self::Silence | Self::PublisherSilent | Self::OlderImage => {
                Cure::NextNumber
            }
            Self::Crossed => Cure::Uncrossing,
            _ => Cure::OnlyAnImage,
        }
    }

    /// Whether an update can clear the mark. Any other cause must be added to it, not left out.
    pub fn is_doubt(self) -> bool {
        self.cure() != Cure::OnlyAnImage
    }

    /// Whether the publisher may have started again meanwhile.
    pub fn follows_absence(self) -> bool {
        matches!(self, Self::Restart | Self::Crash | Self::PublisherGone)
    }
}

/// The causes that stand against one image.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Marks {
    /// Oldest first. Causes with the same cure end together, so only the first of them is kept.
    causes: [Option<Reason>; 3],
    /// The longest-lasting cause that [`Reason::follows_absence`], even if it was not kept above.
    absence: Option<Reason>,
}

impl Marks {
    #[inline(always)]
    pub fn first(&self) -> Option<Reason> {
        self.causes[0]
    }

    /// The one cause to write in a record: the first that only an image ends, if there is one.
    pub fn most_lasting(&self) -> Option<Reason> {
        self.standing().find(|reason| !reason.is_doubt()).or(self.first())
    }

    fn standing(&self) -> impl Iterator<Item = Reason> + use<> {
        self.causes.into_iter().flatten()
    }

    pub fn has(&self, reason: Reason) -> bool {
        self.causes.contains(&Some(reason))
    }

    /// Whether any image may start the numbering again.
    pub fn allow_renumbering(&self) -> bool {
        self.absence.is_some()
    }

    #[cold]
    pub fn add(&mut self, reason: Reason) {
        if reason.follows_absence() && self.absence.is_none_or(Reason::is_doubt) {
            self.absence = Some(reason);
        }
        let is_its_place =
            |cause: &&mut Option<Reason>| cause.is_none_or(|c| c.cure() == reason.cure());
        if let Some(cause) = self.causes.iter_mut().find(is_its_place) {
            cause.get_or_insert(reason);
        }
    }

    /// An update came that is numbered last + 1.
    #[cold]
    pub fn followed_on(&mut self) {
        self.absence = self.absence.filter(|reason| !reason.is_doubt());
        // After a gap, an update follows on from the gap and not from the older image.
        if !(self.has(Reason::OlderImage) && self.has(Reason::Gap)) {
            self.end(Cure::NextNumber);
        }
    }

    pub fn uncrossed(&mut self) {
        self.end(Cure::Uncrossing);
    }

    fn end(&mut self, cure: Cure) {
        let mut others = self.standing().filter(|reason| reason.cure() != cure);
        self.causes = std::array::from_fn(|_| others.next());
    }
}
