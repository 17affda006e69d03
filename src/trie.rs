//! Values filed under subject patterns, found by subject.

use foldhash::HashMap;

#[derive(Clone, Debug)]
pub struct Trie<T> {
    children: HashMap<Box<[u8]>, Trie<T>>,
    /// The child for `*`.
    any: Option<Box<Trie<T>>>,
    /// The value of the pattern that ends here, and of the one that goes on with `>`.
    exact: Option<Box<T>>,
    rest: Option<Box<T>>,
}

impl<T> Default for Trie<T> {
    fn default() -> Self {
        Self { children: HashMap::default(), any: None, exact: None, rest: None }
    }
}

#[inline]
fn split(subject: &[u8]) -> (&[u8], Option<&[u8]>) {
    match subject.iter().position(|&byte| byte == b'.') {
        Some(dot) => (&subject[..dot], Some(&subject[dot + 1..])),
        None => (subject, None),
    }
}

impl<T> Trie<T> {
    pub fn is_empty(&self) -> bool {
        self.children.is_empty()
            && self.any.is_none()
            && self.exact.is_none()
            && self.rest.is_none()
    }

    /// The value under `pattern`, made if there is none.
    pub fn entry(&mut self, pattern: &[u8]) -> &mut T
    where
        T: Default,
    {
        let mut node = self;
        for token in crate::subject::tokens(pattern) {
            node = match token {
                b">" => return node.rest.get_or_insert_default(),
                b"*" => node.any.get_or_insert_default(),
                _ => node.children.entry(token.into()).or_default(),
            };
        }
        node.exact.get_or_insert_default()
    }

    /// Lets `keep` change the value under `pattern`, and removes it if that returns false.
    pub fn retain(&mut self, pattern: &[u8], keep: impl FnOnce(&mut T) -> bool) {
        self.retain_below(Some(pattern), keep);
    }

    fn retain_below(&mut self, pattern: Option<&[u8]>, keep: impl FnOnce(&mut T) -> bool) {
        match pattern.map(split) {
            None => drop(self.exact.take_if(|value| !keep(value))),
            Some((b">", _)) => drop(self.rest.take_if(|value| !keep(value))),
            Some((b"*", rest)) => drop(self.any.take_if(|child| {
                child.retain_below(rest, keep);
                child.is_empty()
            })),
            Some((token, rest)) => {
                let Some(child) = self.children.get_mut(token) else { return };
                child.retain_below(rest, keep);
                if child.is_empty() {
                    self.children.remove(token);
                }
            }
        }
    }

    /// Visits the value of each pattern that matches `subject`, always in the same order.
    ///
    /// Returns how many of its bytes decided that. If they are not all, every longer subject that
    /// starts with them has the same matches.
    #[inline]
    pub fn matches<'a>(&'a self, subject: &[u8], visit: &mut impl FnMut(&'a T)) -> usize {
        let (mut node, mut remaining, mut all_decide) = (self, Some(subject), false);
        let unread = loop {
            let Some(unread) = remaining else {
                node.exact.iter().for_each(|value| visit(value));
                break None;
            };
            if let Some(value) = &node.rest {
                visit(value);
            }
            if node.any.is_none() && node.children.is_empty() {
                break remaining;
            }
            let (token, rest) = split(unread);
            if let Some(any) = &node.any {
                any.matches_below(rest, visit);
                all_decide = true;
            }
            let Some(child) = node.children.get(token) else { break rest };
            (node, remaining) = (child, rest);
        };
        subject.len() - unread.filter(|_| !all_decide).map_or(0, <[u8]>::len)
    }

    /// Like [`Self::matches`], but only for patterns that spell out the first token.
    pub fn matches_by_name<'a>(&'a self, subject: &[u8], visit: &mut impl FnMut(&'a T)) {
        let (token, rest) = split(subject);
        if let Some(child) = self.children.get(token) {
            child.matches_below(rest, visit);
        }
    }

    /// Whether some pattern starts with this token.
    pub fn has_name(&self, token: &[u8]) -> bool {
        self.children.contains_key(token)
    }

    fn matches_below<'a>(&'a self, rest: Option<&[u8]>, visit: &mut impl FnMut(&'a T)) {
        match (rest, &self.exact) {
            (Some(rest), _) => _ = self.matches(rest, visit),
            (None, Some(value)) => visit(value),
            (None, None) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn finds_exactly_the_matching_patterns(
            steps in prop::collection::vec((r"([ab*]\.){0,2}[ab*>]", any::<bool>()), 0..40),
            subject in r"([ab]\.){0,3}[ab]",
            other_end in r"([ab]\.){0,2}[ab]",
        ) {
            let (mut trie, mut model) = (Trie::<String>::default(), BTreeSet::new());
            for (pattern, add) in steps {
                if add {
                    trie.entry(pattern.as_bytes()).clone_from(&pattern);
                    model.insert(pattern);
                } else {
                    trie.retain(pattern.as_bytes(), |_| false);
                    model.remove(&pattern);
                }
            }
            let mut found = Vec::new();
            let len = trie.matches(subject.as_bytes(), &mut |pattern| found.push(pattern.clone()));
            if len < subject.len() {
                let (other, mut same) = (format!("{}{other_end}", &subject[..len]), Vec::new());
                trie.matches(other.as_bytes(), &mut |pattern| same.push(pattern.clone()));
                prop_assert_eq!(&same, &found);
            }
            found.sort();
            let matching = model.iter().filter(|p| crate::subject::covers(p.as_bytes(), subject.as_bytes()));
            prop_assert_eq!(found, matching.cloned().collect::<Vec<_>>());
            model.iter().for_each(|pattern| trie.retain(pattern.as_bytes(), |_| false));
            prop_assert!(trie.is_empty());
        }
    }
}
