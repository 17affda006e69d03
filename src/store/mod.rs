//! What lives on disk: spill queues, the journal, saved images, history and the audit file.

pub mod audit;
pub mod data_dir;
pub mod disk;
pub mod history;
pub mod images;
pub mod journal;
pub mod spill;
