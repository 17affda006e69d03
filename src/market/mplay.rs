//! OpenMAMA playback files.
