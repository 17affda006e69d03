//! Random views, and what each should show, worked out without the broker's code for them.

use fastrand::Rng;

use super::feed::State;

#[derive(Clone, Default)]
pub struct View {
    is_normal: bool,
    fields: Option<Vec<String>>,
    depth: Option<usize>,
    /// Only subjects whose field `a` is absent or above this.
    floor: Option<u64>,
    latest: bool,
}

impl View {
    /// One that suits a subscription with these options. Half of them are no view at all.
    pub fn random(random: &mut Rng, options: &str) -> Self {
        if options.starts_with("live") || random.bool() {
            return Self::default();
        }
        let conflates = options.contains("conflate") || options.contains("interval");
        // The choices are few, so that subscribers often have a view in common.
        let names = [&["a"][..], &["b", "c", "d"]][random.usize(..2)];
        Self {
            is_normal: true,
            fields: (random.u8(..3) == 0).then(|| names.iter().map(|&name| name.into()).collect()),
            depth: (random.u8(..3) == 0).then(|| random.usize(1..3)),
            floor: (random.u8(..3) == 0).then(|| random.u64(1..3) * 400),
            latest: conflates && random.bool(),
        }
    }

    /// What it adds to a subscription's options.
    pub fn options(&self) -> String {
        let options = [
            self.is_normal.then(|| ",normal".into()),
            self.fields.as_ref().map(|names| format!(",fields={}", names.join("+"))),
            self.depth.map(|depth| format!(",depth={depth}")),
            self.floor.map(|floor| format!(",where=a%20IS%20NULL%20OR%20a%3E{floor}")),
            self.latest.then(|| ",latest".into()),
        ];
        options.into_iter().flatten().collect()
    }

    /// Whether a subscriber's last number may be behind the cache's.
    pub fn leaves_updates_out(&self) -> bool {
        self.is_normal
    }

    /// What it shows of a subject, unless its filter leaves that out.
    pub fn of(&self, subject: &str, state: &State) -> Option<State> {
        if state.get("a").zip(self.floor).is_some_and(|(&a, floor)| a <= floor) {
            return None;
        }
        let mut shown = state.clone();
        match (subject.contains("book"), self.depth, &self.fields) {
            // All levels are bids, and their prices have one digit.
            (true, Some(depth), _) => shown = shown.into_iter().rev().take(depth).collect(),
            (_, _, Some(names)) => shown.retain(|name, _| names.contains(name)),
            (_, _, None) => {}
        }
        Some(shown)
    }
}
