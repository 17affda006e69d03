//! Market data: fields, dictionaries, merging, the order book and the encodings.
