//! What lives on disk: spill queues, the journal and saved images.

pub mod data_dir;
pub mod disk;
pub mod images;
pub mod journal;
pub mod spill;
