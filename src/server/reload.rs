//! The settings that a running server can take over.

use super::Server;
use crate::listen::tls::Tls;
use crate::settings::Settings;
use crate::subject;

impl Server {
    /// Has the audit file opened again by its name, as after it was rotated.
    pub(crate) fn reopen_audit_file(&self) {
        if let Some((file, path)) =
            self.context.broker.resources.audit_file.as_ref().zip(self.settings.audit_file.as_ref())
        {
            file.reopen(path);
        }
    }

    /// Takes over the users, rights, certificate and added subjects of `new`: all of them, or none.
    /// The log's level is for the caller to apply.
    pub(crate) fn reload(&mut self, new: Settings) -> anyhow::Result<()> {
        // A file that was caught half saved must not open the doors.
        let (broker, tls) = (&self.context.broker, &self.context.tls);
        let loses_users = new.users.is_empty() && broker.has_users();
        anyhow::ensure!(!loses_users, "removing the last user takes a restart");
        let loses_tls = new.tls.is_none() && tls.acceptor().is_some();
        anyhow::ensure!(!loses_tls, "turning tls off takes a restart");
        let certificate = new.tls.as_ref().map(Tls::load).transpose()?;
        broker.replace_users(&new).map_err(anyhow::Error::msg)?;
        tls.set(certificate);
        let running = &mut self.settings;
        running.users.clone_from(&new.users);
        running.no_auth_user.clone_from(&new.no_auth_user);
        running.tls.clone_from(&new.tls);
        running.log.level = new.log.level;
        self.add_subjects(&new);
        let unapplied = differences(&self.settings, &new);
        if !unapplied.is_empty() {
            tracing::warn!("changes to these settings take a restart: {}", unapplied.join(", "));
        }
        Ok(())
    }

    /// On a bus, a node's subjects are fixed when it joins, so nothing is added there.
    fn add_subjects(&mut self, new: &Settings) {
        for vpn in self.context.broker.vpns() {
            let (Some(running), Some(wanted)) =
                (self.settings.vpns.get_mut(&vpn.name), new.vpns.get(&vpn.name))
            else {
                continue;
            };
            for (number, cache) in vpn.caches().all.iter().enumerate() {
                let Some(patterns) = wanted.caches.get(&cache.name).map(|cache| &cache.subjects)
                else {
                    continue;
                };
                let held = vpn.caches().patterns_of(number);
                let others = (0..vpn.caches().all.len()).filter(|&other| other != number);
                let others =
                    Vec::from_iter(others.flat_map(|other| vpn.caches().patterns_of(other)));
                let is_free = |pattern: &str| {
                    !others
                        .iter()
                        .any(|other| subject::overlap(other.as_bytes(), pattern.as_bytes()))
                };
                for pattern in patterns.iter().filter(|pattern| !held.contains(pattern)) {
                    if running.bus.is_none() && is_free(pattern) {
                        vpn.caches().configure_pattern(number, pattern);
                        tracing::info!("cache.{} now holds {pattern:?}", cache.name);
                    } else {
                        tracing::warn!(
                            "cache.{}: on a bus, or while another cache holds it, adding {pattern:?} takes a restart",
                            cache.name
                        );
                    }
                }
                let held = vpn.caches().patterns_of(number);
                if let Some(settings) = running.caches.get_mut(&cache.name)
                    && patterns.iter().all(|pattern| held.contains(pattern))
                    && settings.subjects.iter().all(|pattern| patterns.contains(pattern))
                {
                    settings.subjects.clone_from(patterns);
                }
            }
        }
    }
}

/// The keys and tables in which two settings differ, besides those that a reload always takes over.
fn differences(running: &Settings, new: &Settings) -> Vec<&'static str> {
    let differs = [
        ("name", running.name != new.name),
        ("advertise", running.advertise != new.advertise),
        ("data_dir", running.data_dir != new.data_dir),
        ("allow_anonymous", running.allow_anonymous != new.allow_anonymous),
        ("save_interval", running.save_interval != new.save_interval),
        ("[listen]", running.listen != new.listen),
        ("[limits]", running.limits != new.limits),
        ("[pools]", running.buffer_sizes != new.buffer_sizes),
        ("log.format", running.log != new.log),
        ("audit.file", running.audit_file != new.audit_file),
        ("[cache], [flow], [durables], [bus] or [vpn]", running.vpns != new.vpns),
    ];
    differs.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
}
