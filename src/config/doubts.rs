//! Settings that are valid, but most likely not what was meant.

use crate::settings::{DEFAULT_VPN, Settings};

/// A note for each pattern that looks like a mistake.
pub fn about(settings: &Settings) -> Vec<String> {
    let mut lists = Vec::new();
    for (name, vpn) in &settings.vpns {
        let table = if name == DEFAULT_VPN { String::new() } else { format!("vpn.{name}.") };
        for (name, cache) in &vpn.caches {
            lists.push((format!("{table}cache.{name}.subjects"), &cache.subjects));
        }
        if let Some(bus) = &vpn.bus {
            lists.push((format!("{table}bus.subjects"), &bus.subjects));
        }
    }
    for (name, user) in &settings.users {
        lists.push((format!("users.{name}.publish"), &user.publish));
        lists.push((format!("users.{name}.subscribe"), &user.subscribe));
        lists.push((format!("users.{name}.deny"), &user.deny));
    }
    let mut notes = Vec::new();
    for (key, patterns) in lists {
        for pattern in patterns {
            if let Some(cause) = mistake_in(pattern) {
                notes.push(format!("{key}: {pattern:?} is likely to match nothing: {cause}"));
            }
        }
    }
    notes
}

fn mistake_in(pattern: &str) -> Option<&'static str> {
    let has_word = |is_odd: fn(&str) -> bool| pattern.split('.').any(is_odd);
    if pattern.contains([',', ';']) {
        Some("it is one pattern; give several as a list, or repeat the flag")
    } else if has_word(|word| word.len() > 1 && word.contains(['*', '>'])) {
        Some("* and > are wildcards only as whole words between dots, as in NYSE.>")
    } else if pattern.split(['.', '/']).any(|word| word == "#" || word == "+") {
        Some("the wildcards are * for one word and > for the rest, between dots, as in NYSE.>")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_brokers_wildcards_and_lists_in_one_string_are_doubted() {
        for pattern in ["md.>,fx.>", "md.A;md.B", "NYSE/>", "md.IB*", "'md.>'", "md.#", "md/+/x"] {
            assert!(mistake_in(pattern).is_some(), "{pattern}");
        }
        for pattern in [">", "md.*.book", "FX.EUR/USD", "FX.EUR/USD.>", "CME.C#1", "orders"] {
            assert_eq!(mistake_in(pattern), None, "{pattern}");
        }
    }
}
