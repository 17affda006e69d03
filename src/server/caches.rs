//! A VPN's caches, with their plug-ins and dictionaries.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;

use super::Plugins;
use crate::cache::{self, Cache, Caches, Dictionaries, Pools};
use crate::market::dictionary::{Dictionary, File};
use crate::settings;

const MAX_DOUBTS_LOGGED: usize = 10;

pub fn build(vpn: &settings::Vpn, plugins: &Plugins, pools: &Arc<Pools>) -> anyhow::Result<Caches> {
    let cache = |(name, settings): (&String, &settings::Cache)| {
        let plugin = plugins.get(&settings.plugin).cloned().or_else(|| cache::built_in(settings));
        let plugin = plugin.with_context(|| {
            format!(
                "cache.{name}.plugin: expected \"openmama\" or \"raw\", not {:?}",
                settings.plugin
            )
        })?;
        let dictionaries =
            dictionaries(settings).with_context(|| format!("cache.{name}.dictionary"))?;
        Ok(Cache::new(name.clone(), settings.clone(), plugin, dictionaries, pools.clone()))
    };
    vpn.caches.iter().map(cache).collect::<anyhow::Result<_>>().map(Caches::new)
}

fn dictionaries(settings: &settings::Cache) -> anyhow::Result<Dictionaries> {
    let default = match &settings.dictionary {
        Some(path) => read(path)?,
        None => Arc::new(Dictionary::standard()),
    };
    let by_source = settings.source_dictionaries.iter();
    let by_source = by_source.map(|(source, path)| Ok((source.as_bytes().into(), read(path)?)));
    Ok(Dictionaries { default, by_source: by_source.collect::<anyhow::Result<_>>()? })
}

fn read(path: &Path) -> anyhow::Result<Arc<Dictionary>> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
    anyhow::ensure!(!bytes.contains(&0), "{path:?} is not UTF-8 text");
    // A byte of an older encoding in a comment must not matter.
    let file = File::read(&String::from_utf8_lossy(&bytes)).with_context(|| format!("{path:?}"))?;
    for (line, doubt) in file.doubts.iter().take(MAX_DOUBTS_LOGGED) {
        tracing::warn!("Mama Logs: {path:?}, line {line}: {doubt}");
    }
    if let Some(more @ 1..) = file.doubts.len().checked_sub(MAX_DOUBTS_LOGGED) {
        tracing::warn!("Mama Logs: {path:?} has {more} more such lines");
    }
    let dictionary = Dictionary::declaring(file.declared).with_context(|| format!("{path:?}"))?;
    tracing::info!("Mama Logs: read {} fields from {path:?}", dictionary.declared().len());
    Ok(Arc::new(dictionary))
}
