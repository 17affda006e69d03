//! The flags that `sub` and `get` share to ask for a view.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_');

/// A value as it is written in a `$SUB` option.
pub fn encoded(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

#[derive(clap::Args)]
#[command(next_help_heading = "View")]
pub struct View {
    /// Only whole images, applied updates and DELETEs, in one spelling
    #[arg(long)]
    normal: bool,
    /// Only these fields, such as wBidPrice,wAskPrice
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    fields: Vec<String>,
    /// Only what matches this expression, such as 'wBidSize >= 1000'
    #[arg(long = "where", value_name = "EXPRESSION", allow_hyphen_values = true)]
    pub filter: Option<String>,
}

impl View {
    /// The `$SUB` options for this view, with so many levels of a book.
    pub fn options(&self, depth: Option<u32>) -> impl Iterator<Item = String> + use<> {
        let fields: Vec<_> = self.fields.iter().map(|name| encoded(name)).collect();
        let options = [
            self.normal.then(|| "normal".to_owned()),
            (!fields.is_empty()).then(|| format!("fields={}", fields.join("+"))),
            depth.map(|depth| format!("depth={depth}")),
            self.filter.as_ref().map(|filter| format!("where={}", encoded(filter))),
        ];
        options.into_iter().flatten()
    }

    /// Adds to the body of a `$GET` all but the filter, which that does not take.
    pub fn add_to(&self, depth: Option<u32>, body: &mut Value) {
        if self.normal {
            body["normal"] = true.into();
        }
        if !self.fields.is_empty() {
            body["fields"] = self.fields.iter().flat_map(|names| names.split('+')).collect();
        }
        if let Some(depth) = depth {
            body["depth"] = depth.into();
        }
    }
}
