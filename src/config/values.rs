//! The kinds of value that a key can take. Flags and legacy files give only text, so every kind
//! also reads its text form.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use toml::Value;

use super::given::Given;
use crate::daily::Daily;
use crate::settings::{GIB, KIB, MIB, Secret};
use crate::subject;

const HIDDEN: &str = "<hidden>";
const MAX_NAME_LEN: usize = 128;

/// What is wrong with a value. It quotes no value that could be a secret.
pub type Problem = String;

pub trait Kind {
    type Value;

    fn parse(&self, value: &Value) -> Result<Self::Value, Problem>;

    /// A form that `parse` reads back, but for secrets.
    fn show(&self, value: &Self::Value) -> Value;

    fn parse_given(&self, given: &Given) -> Result<Self::Value, Problem> {
        self.parse(&given.value)
    }
}

/// A kind made of its two functions.
struct Simple<P, T> {
    parse: P,
    show: fn(&T) -> Value,
}

impl<T, P: Fn(&Value) -> Result<T, Problem>> Kind for Simple<P, T> {
    type Value = T;

    fn parse(&self, value: &Value) -> Result<T, Problem> {
        (self.parse)(value)
    }

    fn show(&self, value: &T) -> Value {
        (self.show)(value)
    }
}

/// A kind that is one piece of text, which `parse` accepts or else is not what was `expected`.
fn scalar<T>(
    expected: impl Into<String>,
    parse: impl Fn(&str) -> Option<T>,
    show: fn(&T) -> Value,
) -> impl Kind<Value = T> {
    let problem = format!("expected {}", expected.into());
    let parse = move |value: &Value| text_of(value).and_then(|t| parse(&t)).ok_or(problem.clone());
    Simple { parse, show }
}

fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => Some(value.to_string()),
        _ => None,
    }
}

fn show_text(text: &impl AsRef<str>) -> Value {
    text.as_ref().into()
}

fn filled(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

pub fn text() -> impl Kind<Value = String> {
    scalar("some text", filled, show_text)
}

pub fn secret() -> impl Kind<Value = Secret> {
    scalar("some text", |text| filled(text).map(Secret), |_| HIDDEN.into())
}

pub fn password_hash() -> impl Kind<Value = Secret> {
    let parse = |text: &str| {
        let hash = argon2::PasswordHash::new(text.trim()).ok()?;
        let usable = hash.algorithm == argon2::ARGON2ID_IDENT
            && hash.hash.is_some()
            && argon2::Params::try_from(&hash).is_ok();
        usable.then(|| Secret(text.trim().to_owned()))
    };
    scalar("an argon2id hash, which `tickwell passwd` makes", parse, |_| HIDDEN.into())
}

pub fn token_digest() -> impl Kind<Value = Secret> {
    let parse = |text: &str| {
        let text = text.trim().to_lowercase();
        let digits = text.strip_prefix("sha256:")?;
        let is_digest = digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_digest.then(|| Secret(digits.to_owned()))
    };
    scalar("\"sha256:\" and the token's digest, which `tickwell token` makes", parse, |_| {
        HIDDEN.into()
    })
}

pub fn public_nkey() -> impl Kind<Value = String> {
    let parse = |text: &str| {
        let key = text.trim();
        (key.starts_with('U') && nkeys::KeyPair::from_public_key(key).is_ok())
            .then(|| key.to_owned())
    };
    scalar(
        "a user's public nkey, which starts with U; its seed stays with the client",
        parse,
        show_text,
    )
}

pub const NAME_RULE: &str = "a name of at most 128 letters, digits, dashes and underscores";

/// Whether `name` is safe both as one token of a subject and as a file's name.
pub fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_LEN).contains(&name.len())
        && name.chars().all(|c| c.is_alphanumeric() || c == '-' || c == '_')
}

pub fn name() -> impl Kind<Value = String> {
    scalar(NAME_RULE, |text| is_name(text).then(|| text.to_owned()), show_text)
}

pub fn node_name() -> impl Kind<Value = String> {
    scalar(NAME_RULE, |text| Some(text.replace('.', "-")).filter(|name| is_name(name)), show_text)
}

pub fn switch() -> impl Kind<Value = bool> {
    let parse = |text: &str| match text.to_lowercase().as_str() {
        "true" | "yes" => Some(true),
        "false" | "no" => Some(false),
        _ => None,
    };
    scalar("true or false", parse, |&on| on.into())
}

/// One of a few words, in any letter case. The first word for a value is the one shown.
pub struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Kind for Choice<T> {
    type Value = T;

    fn parse(&self, value: &Value) -> Result<T, Problem> {
        let text = value.as_str().unwrap_or_default();
        let found = self.0.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        found.map(|&(_, value)| value).ok_or_else(|| {
            let words: Vec<_> = self.0.iter().map(|(word, _)| format!("{word:?}")).collect();
            format!("expected one of {}, not {value}", words.join(", "))
        })
    }

    fn show(&self, value: &T) -> Value {
        self.0.iter().find(|(_, other)| other == value).map_or("", |(word, _)| word).into()
    }
}

pub fn count(range: RangeInclusive<u32>) -> impl Kind<Value = u64> {
    let expected = format!("a whole number from {} to {}", range.start(), range.end());
    let parse = move |text: &str| {
        text.replace('_', "").parse().ok().filter(|count| range.contains(count)).map(u64::from)
    };
    scalar(expected, parse, |&count| Value::Integer(count as i64))
}

pub fn fraction() -> impl Kind<Value = f64> {
    let parse = |text: &str| text.parse::<f64>().ok().filter(|part| (0.0..=1.0).contains(part));
    scalar("a number from 0 to 1, such as 0.6", parse, |&part| part.into())
}

fn parse_size(text: &str, range: &RangeInclusive<u64>) -> Option<u64> {
    let size: bytesize::ByteSize = text.trim().replace('_', "").parse().ok()?;
    range.contains(&size.0).then_some(size.0)
}

/// Exact, where a display rounded to one decimal would not be.
fn show_size(&bytes: &u64) -> Value {
    let units = [(GIB * MIB, "PiB"), (GIB * KIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")];
    match units.iter().find(|(unit, _)| bytes.is_multiple_of(*unit)) {
        Some((unit, name)) => format!("{}{name}", bytes / unit).into(),
        None => Value::Integer(bytes as i64),
    }
}

fn size_rule(range: &RangeInclusive<u64>) -> String {
    let (least, most) = (show_size(range.start()), show_size(range.end()));
    format!("a count of bytes or a size such as \"2MiB\", from {least} to {most}")
}

pub fn size(range: RangeInclusive<u64>) -> impl Kind<Value = u64> {
    scalar(size_rule(&range), move |text| parse_size(text, &range), show_size)
}

pub fn size_or_unlimited(range: RangeInclusive<u64>) -> impl Kind<Value = Option<u64>> {
    let expected = format!("-1 for no limit, or {}", size_rule(&range));
    let parse = move |text: &str| match text {
        "-1" => Some(None),
        _ => parse_size(text, &range).map(Some),
    };
    scalar(expected, parse, |limit| limit.as_ref().map_or(Value::Integer(-1), show_size))
}

pub struct Time(pub RangeInclusive<Duration>);

impl Kind for Time {
    type Value = Duration;

    fn parse(&self, value: &Value) -> Result<Duration, Problem> {
        let time = text_of(value).and_then(|text| humantime::parse_duration(&text).ok());
        time.filter(|time| self.0.contains(time)).ok_or_else(|| {
            let (least, most) = (self.show(self.0.start()), self.show(self.0.end()));
            format!("expected a time with its unit, such as \"50ms\", from {least} to {most}")
        })
    }

    fn show(&self, time: &Duration) -> Value {
        humantime::format_duration(*time).to_string().into()
    }
}

/// A time that is in milliseconds when it has no unit and its key is spelt as FioranoMQ does.
pub struct FlowTime(pub Time);

impl Kind for FlowTime {
    type Value = Duration;

    fn parse(&self, value: &Value) -> Result<Duration, Problem> {
        self.0.parse(value)
    }

    fn show(&self, time: &Duration) -> Value {
        self.0.show(time)
    }

    fn parse_given(&self, given: &Given) -> Result<Duration, Problem> {
        let fiorano = given.spelling.rsplit('.').next().is_some_and(|key| !key.contains('_'));
        match text_of(&given.value).and_then(|text| text.parse::<u64>().ok()) {
            Some(millis) if fiorano => self.parse(&format!("{millis}ms").into()),
            _ => self.parse(&given.value),
        }
    }
}

pub fn directory() -> impl Kind<Value = PathBuf> {
    scalar("a directory's path", |text| filled(text).map(PathBuf::from), show_path)
}

/// A file that need not exist yet.
pub fn new_file() -> impl Kind<Value = PathBuf> {
    scalar("a file's path", |text| filled(text).map(PathBuf::from), show_path)
}

pub fn daily() -> impl Kind<Value = Daily> {
    let expected = r#"a time of day and an IANA time zone, such as "06:00 America/New_York""#;
    scalar(expected, |text| text.parse().ok(), |daily: &Daily| daily.to_string().into())
}

/// A file that exists.
pub fn file() -> impl Kind<Value = PathBuf> {
    let parse = |value: &Value| {
        let path = PathBuf::from(value.as_str().ok_or("expected a file's path")?);
        match path.metadata() {
            Ok(found) if found.is_dir() => Err(format!("{path:?} is a directory")),
            Ok(_) => Ok(path),
            // The path is not quoted, because people paste a key where its file's name belongs.
            Err(error) if value.to_string().contains("-----") => Err(error.to_string()),
            Err(error) => Err(format!("{path:?}: {error}")),
        }
    };
    Simple { parse, show: show_path }
}

fn show_path(path: &impl AsRef<std::path::Path>) -> Value {
    path.as_ref().display().to_string().into()
}

pub fn pattern() -> impl Kind<Value = String> {
    let parse = |value: &Value| match value.as_str() {
        Some(text) if subject::is_pattern(text.as_bytes()) && !text.starts_with('[') => {
            Ok(text.to_owned())
        }
        _ => Err(format!("{value} is not a subject pattern such as \"md.>\"")),
    };
    Simple { parse, show: show_text }
}

pub fn listen_address() -> impl Kind<Value = Option<String>> {
    let parse = |text: &str| {
        if text.eq_ignore_ascii_case("off") {
            return Some(None);
        }
        port_of(text).map(|_| Some(text.to_owned()))
    };
    scalar("\"HOST:PORT\" or \"off\"", parse, |address| address.as_deref().unwrap_or("off").into())
}

/// An address that others can connect to.
pub fn reachable_address() -> impl Kind<Value = String> {
    let is_any = |text: &str| text.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_unspecified());
    let parse = move |text: &str| (port_of(text)? != 0 && !is_any(text)).then(|| text.to_owned());
    scalar("\"HOST:PORT\", as clients reach this node", parse, show_text)
}

fn port_of(address: &str) -> Option<u16> {
    let (host, port) = address.rsplit_once(':')?;
    port.parse().ok().filter(|_| is_host_name(host) || address.parse::<SocketAddr>().is_ok())
}

fn is_host_name(text: &str) -> bool {
    text.split('.').all(is_name)
}

pub fn host_name() -> impl Kind<Value = String> {
    let parse = |text: &str| is_host_name(text).then(|| text.to_lowercase());
    scalar("a host's name, with no scheme or port", parse, show_text)
}

/// A site, brought to the one spelling that browsers give it in `Origin`.
pub fn origin() -> impl Kind<Value = String> {
    let parse = |text: &str| {
        let text = text.trim().to_lowercase();
        let (scheme, place) = text.strip_suffix('/').unwrap_or(&text).split_once("://")?;
        let (host, port) = match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse::<u16>().ok()?)),
            None => (place, None),
        };
        let is_host = (is_host_name(host) && host.is_ascii())
            || format!("{host}:0").parse::<std::net::SocketAddrV6>().is_ok();
        let port = port.filter(|&port| !matches!((scheme, port), ("http", 80) | ("https", 443)));
        let port = port.map(|port| format!(":{port}")).unwrap_or_default();
        (is_name(scheme) && is_host).then(|| format!("{scheme}://{host}{port}"))
    };
    scalar("an origin such as \"https://app.example\", with no path or wildcard", parse, show_text)
}

pub fn server_url() -> impl Kind<Value = Secret> {
    let parse = |text: &str| {
        text.parse::<crate::server_url::ServerUrl>().ok().map(|_| Secret(text.to_owned()))
    };
    let show = |url: &Secret| match url.0.rsplit_once('@') {
        Some((_, host)) => format!("{HIDDEN}@{host}").into(),
        None => show_text(&url.0),
    };
    scalar("a URL such as \"nats://10.0.0.1:4222\"", parse, show)
}

/// Any number of values. One alone needs no brackets.
pub struct List<K>(pub K);

impl<K: Kind> Kind for List<K> {
    type Value = Vec<K::Value>;

    fn parse(&self, value: &Value) -> Result<Self::Value, Problem> {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        items.iter().map(|item| self.0.parse(item)).collect()
    }

    fn show(&self, items: &Self::Value) -> Value {
        Value::Array(items.iter().map(|item| self.0.show(item)).collect())
    }
}

pub fn five_ascending_sizes(range: RangeInclusive<u64>) -> impl Kind<Value = [u64; 5]> {
    let parse = move |value: &Value| {
        let problem = || format!("expected five ascending sizes, each {}", size_rule(&range));
        let sizes = List(size(range.clone())).parse(value).map_err(|_| problem())?;
        let five = <[u64; 5]>::try_from(sizes).ok().filter(|five| five.is_sorted_by(|a, b| a < b));
        five.ok_or_else(|| format!("{}, not {value}", problem()))
    };
    Simple { parse, show: |sizes: &[u64; 5]| Value::Array(sizes.iter().map(show_size).collect()) }
}
