//! The fields that the broker itself reads. They have the same id in every dictionary, whatever
//! fid a site gives them.

use std::ops::Range;

macro_rules! known {
    ($($id:literal $($constant:ident)? : $name:literal,)*) => {
        $($(pub const $constant: u16 = $id;)?)*
        const NAMES: &[&str] = &[$($name),*];
    };
}

known! {
    0 MSG_TYPE: "MdMsgType",
    1 SEQ_NUM: "MdSeqNum",
    2 CONFLATE_COUNT: "wConflateCount",
    3 MSG_NUM: "MdMsgNum",
    4 MSG_TOTAL: "MdMsgTotal",
    5 MSG_STATUS: "MdMsgStatus",
    6 SENDER_ID: "MamaSenderId",
    7 BOOK_TIME: "wBookTime",
    8 SRC_TIME: "wSrcTime",
    9 BOOK_TYPE: "wBookType",
    10 NUM_LEVELS: "wNumLevels",
    11 PRICE_LEVELS: "wPriceLevels",
    12 BID_MARKET_ORDERS: "wBidMarketOrders",
    13 ASK_MARKET_ORDERS: "wAskMarketOrders",
    14 PL_PRICE: "wPlPrice",
    15 PL_SIDE: "wPlSide",
    16 PL_ACTION: "wPlAction",
    17 PL_SIZE: "wPlSize",
    18: "wPlSizeChange",
    19 PL_NUM_ENTRIES: "wPlNumEntries",
    20 PL_NUM_ATTACH: "wPlNumAttach",
    21 PL_ENTRIES: "wPlEntries",
    22 PL_TIME: "wPlTime",
    23: "wPlPosition",
    24 ENTRY_ID: "wEntryId",
    25 ENTRY_ACTION: "wEntryAction",
    26 ENTRY_SIZE: "wEntrySize",
    27 ENTRY_POSITION: "wEntryPosition",
    28 ENTRY_TIME: "wEntryTime",
    29 ENTRY_STATUS: "wEntryStatus",
    30 ENTRY_REASON: "wEntryReason",
}

/// These describe one message, not the instrument, so they are never merged into an image.
pub const PER_MESSAGE: Range<u16> = MSG_TYPE..MSG_STATUS;
/// `wPriceLevel1` to `wPriceLevel100`.
pub const NUMBERED_LEVELS: Range<u16> = NAMES.len() as u16..NAMES.len() as u16 + 100;
/// `wPlEntry1` to `wPlEntry100`.
pub const NUMBERED_ENTRIES: Range<u16> = NUMBERED_LEVELS.end..NUMBERED_LEVELS.end + 100;
/// Everything in a book message that describes its levels and entries.
pub const BOOK_CONTENT: Range<u16> = BOOK_TYPE..NUMBERED_ENTRIES.end;

/// The names, in the order of their ids.
pub fn names() -> impl Iterator<Item = String> {
    let numbered = |stem| (1..=100).map(move |number| format!("{stem}{number}"));
    let plain = NAMES.iter().map(|&name| name.to_owned());
    plain.chain(numbered("wPriceLevel")).chain(numbered("wPlEntry"))
}
