//! What the order between nodes makes of a message that a cache is about to apply.

use crate::broker::order::{Shape, Verdict};
use crate::cache::{Cache, Decision, Effect, Locked, Message, Outcome, Reason};

/// `None` for a message that no cache acts on, which needs no place in any order.
#[inline]
pub fn shape(cache: &Cache, message: &Message<'_>, decision: Decision) -> Option<Shape> {
    let header = message.decoded.as_ref().ok().map(|decoded| &decoded.header);
    let is_whole = match decision {
        Decision::Discard if header.is_none() => return None,
        Decision::Store => header.is_none_or(|header| header.part <= 1),
        Decision::Remove => true,
        _ => false,
    };
    let number = header.and_then(|header| header.seq).filter(|&seq| seq != 0);
    Some(Shape { is_whole, number: number.filter(|_| cache.settings.arbitrate) })
}

/// Runs `apply` for the image in `slot` if `verdict` allows, and marks what is left in doubt.
#[inline(always)]
pub fn obey<'c>(
    verdict: Verdict,
    decision: Decision,
    (locked, slot): (&mut Locked<'c>, Option<usize>),
    apply: impl FnOnce(&mut Locked<'c>) -> Outcome,
) -> Outcome {
    // A removed image could not be marked, so a doubtful removal only marks it.
    let is_applied = match verdict {
        Verdict::InOrder | Verdict::BeforeLoss => true,
        Verdict::Doubtful(_) => decision != Decision::Remove || slot.is_none(),
        Verdict::Superseded => false,
    };
    let mut outcome = if is_applied { apply(locked) } else { withheld(locked, slot) };
    if let Verdict::Doubtful(reason) = verdict
        && (outcome.effect != Effect::Withheld || !is_applied)
    {
        locked.doubt(&mut outcome, reason);
    } else if verdict == Verdict::BeforeLoss
        && outcome.suspect_before.is_some()
        && outcome.suspect_after.is_none()
    {
        locked.doubt(&mut outcome, Reason::BusLoss);
    }
    outcome
}

#[cold]
fn withheld(locked: &Locked<'_>, slot: Option<usize>) -> Outcome {
    let mark = slot.and_then(|slot| locked.image(slot)?.suspicion());
    Outcome { suspect_after: mark, ..Outcome::new(Effect::Withheld, slot, mark) }
}
