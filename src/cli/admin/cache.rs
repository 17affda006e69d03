//! `tickwell cache`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Admin, age, backup, count, size};
use crate::broker::report::{ImagePage, ImageReport, ImageSearch, InstanceReport, MAX_PAGE};
use crate::cli::client::{self, Connection};
use crate::cli::text::{self, Output, table};

#[derive(clap::Args)]
pub struct Cache {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the cached subjects
    List {
        /// Only those that match
        #[arg(default_value = ">", value_parser = client::pattern)]
        pattern: String,
        /// Only those that are suspect
        #[arg(long)]
        suspect: bool,
    },
    /// Remove images; their image subscribers get a DELETE
    Delete {
        /// A subject or a pattern
        #[arg(value_parser = client::pattern)]
        pattern: String,
    },
    /// Write the images to a file on this machine
    Backup {
        /// Replaced only once the backup is whole
        file: PathBuf,
        /// Only those that match
        #[arg(default_value = ">", value_parser = client::pattern)]
        pattern: String,
    },
    /// Load a backup's images as suspect, where the cache has none
    Restore {
        /// A file from `cache backup`
        file: PathBuf,
    },
    /// List every cache instance, across the bus
    Status,
}

impl Cache {
    pub async fn run(self) -> Result<()> {
        let (mut admin, output) = (Admin::connect(&self.connection).await?, self.output);
        match self.action {
            Action::List { pattern, suspect } => {
                // Each page costs the broker a walk of the cache.
                let (pattern, limit) = (Some(pattern), Some(MAX_PAGE));
                let search = ImageSearch { pattern, suspect, limit, ..ImageSearch::default() };
                list(&mut admin, search, output).await
            }
            Action::Delete { pattern } => {
                let target = json!({"pattern": pattern}).to_string();
                let done: Value = admin.ask("images.delete", target).await?;
                output.print(&done, || format!("Images deleted: {}", text::cell(&done["deleted"])))
            }
            Action::Backup { file, pattern } => {
                let images = backup::write(&mut admin, &file, &pattern).await?;
                output.print(&json!({"images": images}), || format!("Images saved: {images}"))
            }
            Action::Restore { file } => {
                let done = backup::restore(&mut admin, &file).await?;
                output.print(&done, || {
                    let skipped =
                        format!("Skipped, as present or not cached here: {}", done.skipped);
                    format!("Images restored: {}\n{skipped}", done.restored)
                })
            }
            Action::Status => {
                let instances: Vec<InstanceReport> = admin.ask("instances", "").await?;
                let header =
                    ["NODE", "CLUSTER", "DISTRIBUTED", "STATE", "SUBJECTS", "SUSPECT", "LAST LOSS"];
                output.print(&instances, || table(&header, 4, instances.iter().map(instance_row)))
            }
        }
    }
}

async fn list(admin: &mut Admin, mut search: ImageSearch, output: Output) -> Result<()> {
    loop {
        let page: ImagePage = admin.ask("images", json!(search).to_string()).await?;
        if output.is_json() {
            page.images.iter().try_for_each(|image| text::json_line(&json!(image)))?;
        } else {
            let header = ["SUBJECT", "KIND", "STATE", "SEQUENCE", "AGE", "MEMORY"];
            text::line(table(&header, 3, page.images.iter().map(image_row)))?;
        }
        search.after = page.next;
        if search.after.is_none() {
            return Ok(());
        }
    }
}

fn image_row(image: &ImageReport) -> Vec<String> {
    vec![
        image.subject.clone(),
        if image.book { "book" } else { "image" }.into(),
        image.suspect.as_ref().map_or("ok".into(), |reason| format!("suspect: {reason}")),
        image.seq.map_or("-".into(), |number| number.to_string()),
        age(image.age_ms),
        size(image.bytes),
    ]
}

fn instance_row(instance: &InstanceReport) -> Vec<String> {
    let ago = |time| format!("{} ago", age(crate::clock::now().saturating_sub(time)));
    vec![
        instance.node.clone(),
        instance.cluster.clone(),
        instance.distributed_cache.clone(),
        instance.state.clone(),
        count(instance.subjects),
        count(instance.suspect),
        instance.last_loss_unix_ms.map_or("never".into(), ago),
    ]
}
