//! Subjects and the patterns that match them: dot-separated tokens, `*` for one and `>` for the rest.

use crate::short::{self, Block};

/// The longest subject, pattern or reply subject, in bytes.
pub const MAX_LEN: usize = 1024;

/// A subject as text, for reports and events. Subjects are checked to be UTF-8 on their way in.
pub fn text(subject: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(subject)
}

pub fn tokens(subject: &[u8]) -> impl Iterator<Item = &[u8]> {
    subject.split(|&byte| byte == b'.')
}

/// Whether `pattern` is UTF-8 with no empty token, white space or control byte, and `>` only last.
pub fn is_pattern(pattern: &[u8]) -> bool {
    pattern.len() <= MAX_LEN
        && str::from_utf8(pattern).is_ok()
        && pattern.iter().all(|&byte| byte > b' ')
        && tokens(pattern).all(|token| !token.is_empty())
        && tokens(pattern).skip_while(|token| *token != b">").count() <= 1
}

/// Whether a message can be published on `subject`: a pattern without wildcards.
#[inline]
pub fn is_literal(subject: &[u8]) -> bool {
    is_usual(subject) || is_any_literal(subject)
}

#[cold]
fn is_any_literal(subject: &[u8]) -> bool {
    is_pattern(subject) && tokens(subject).all(|token| token != b"*" && token != b">")
}

/// Whether `subject` is a literal one of printable ASCII, with no wildcard character in it.
#[inline(always)]
fn is_usual(subject: &[u8]) -> bool {
    // Each bit of `neighbours` says that a byte of the block and the next are so in the subject.
    let is_clean = |block: &[u8; Block::LEN], neighbours: u32| {
        let (block, dots) = (Block::new(block), Block::new(block).any_of(b"."));
        block.below(b'!') | block.any_of(b"*>") | (dots & dots >> 1 & neighbours) == 0
    };
    let inside_is_clean = match subject.len() {
        1..8 => {
            subject.iter().all(|byte| byte.is_ascii_graphic() && !matches!(byte, b'*' | b'>'))
                && subject.array_windows().all(|pair| pair != b"..")
        }
        8..Block::LEN => is_clean(&bytemuck::cast(short::ends(subject).map(u64::to_le)), !(1 << 7)),
        Block::LEN..=MAX_LEN => {
            let blocks = subject.array_windows().step_by(Block::LEN - 1);
            blocks.chain(subject.last_chunk()).all(|block| is_clean(block, u32::MAX))
        }
        _ => false,
    };
    inside_is_clean && !subject.starts_with(b".") && !subject.ends_with(b".")
}

/// Whether everything that `inner` matches is matched by `pattern`. `inner` may be a plain subject.
pub fn covers(pattern: &[u8], inner: &[u8]) -> bool {
    let mut inner = tokens(inner);
    for token in tokens(pattern) {
        match (token, inner.next()) {
            (b">", Some(_)) => return true,
            (_, None | Some(b">")) => return false,
            (b"*", _) => {}
            (_, Some(other)) if other == token => {}
            _ => return false,
        }
    }
    inner.next().is_none()
}

/// Whether some subject matches both patterns.
pub fn overlap(left: &[u8], right: &[u8]) -> bool {
    let (mut left, mut right) = (tokens(left), tokens(right));
    loop {
        match (left.next(), right.next()) {
            (None, None) | (Some(b">"), Some(_)) | (Some(_), Some(b">")) => return true,
            (Some(a), Some(b)) if a == b || a == b"*" || b == b"*" => {}
            _ => return false,
        }
    }
}

/// For two patterns that overlap: the narrowest that covers both, or with `wider` false the one
/// that matches just what both match.
pub fn combine(left: &str, right: &str, wider: bool) -> String {
    let (left, right): (Vec<_>, Vec<_>) = (left.split('.').collect(), right.split('.').collect());
    let mut tokens = Vec::new();
    for (at, pair) in left.iter().copied().zip(right.iter().copied()).enumerate() {
        match pair {
            (">", _) | (_, ">") if wider => tokens.push(">"),
            (">", _) => tokens.extend(&right[at..]),
            (_, ">") => tokens.extend(&left[at..]),
            ("*", _) | (_, "*") if wider => tokens.push("*"),
            ("*", token) | (token, _) => tokens.push(token),
        }
    }
    tokens.join(".")
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn wildcards_are_whole_tokens() {
        for good in ["a", "a.b", "a*.b>", "$GET.x", "é.ü"] {
            assert!(is_literal(good.as_bytes()), "{good}");
        }
        for bad in ["", ".", "a.", ".a", "a..b", "a b", "a.*", "a.>", "a\r"] {
            assert!(!is_literal(bad.as_bytes()), "{bad}");
        }
        assert!(is_pattern(b"a.*.>") && !is_pattern(b"a.>.b"));
        assert!(!is_literal(&[b'a'; MAX_LEN + 1]) && !is_literal(b"a\xff"));
    }

    fn all_subjects() -> Vec<String> {
        let spell = |len: u32, bits: u32| {
            let tokens: Vec<_> = (0..len).map(|n| ["a", "b"][(bits >> n & 1) as usize]).collect();
            tokens.join(".")
        };
        (1..=5).flat_map(|len| (0..1 << len).map(move |bits| spell(len, bits))).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded(1024))]
        #[test]
        fn the_quick_check_of_a_subject_equals_the_general_one(
            subject in r"a{0,20}[a.*> é\x7f]{0,3}(\.a{0,20})?",
        ) {
            let subject = subject.as_bytes();
            prop_assert_eq!(is_literal(subject), is_any_literal(subject));
        }

        #[test]
        fn cover_and_overlap_agree_with_matching(
            left in r"([ab*]\.){0,3}[ab*>]",
            right in r"([ab*]\.){0,3}[ab*>]",
        ) {
            let (left, right) = (left.as_bytes(), right.as_bytes());
            let subjects = all_subjects();
            let mut in_right = subjects.iter().filter(|s| covers(right, s.as_bytes()));
            prop_assert_eq!(covers(left, right), in_right.clone().all(|s| covers(left, s.as_bytes())));
            prop_assert_eq!(overlap(left, right), in_right.any(|s| covers(left, s.as_bytes())));
        }
    }
}
