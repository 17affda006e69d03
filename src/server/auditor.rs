//! The thread that writes the audit file.

use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::Context;
use serde_json::json;

use crate::broker::Vpn;
use crate::store::audit::{self, AuditFile};
use crate::vitals::Vitals;

/// Dropping it writes what is left, and ends the thread.
pub struct Auditor {
    file: Arc<AuditFile>,
    thread: Option<JoinHandle<()>>,
}

impl Auditor {
    /// Each of `vpns` hears when the writing fails, since that shuts their users out.
    pub fn start(
        file: Arc<AuditFile>,
        path: &Path,
        vpns: Vec<Arc<Vpn>>,
        vitals: &Vitals,
    ) -> anyhow::Result<Self> {
        let opened =
            audit::open(path).with_context(|| format!("audit.file: cannot open {path:?}"))?;
        let (for_thread, path) = (file.clone(), path.to_owned());
        let thread = vitals.spawn_thread("audit", move || {
            let unwritten = for_thread.run(opened, path, |result| {
                let detail = || match &result {
                    Ok(()) => json!({"state": "ready"}),
                    Err(error) => json!({"state": "error", "error": error.to_string()}),
                };
                vpns.iter().for_each(|vpn| vpn.monitor().raise("audit", detail));
            });
            for line in String::from_utf8_lossy(&unwritten).lines() {
                tracing::error!("the audit file did not take {line}");
            }
        })?;
        Ok(Self { file, thread: Some(thread) })
    }
}

impl Drop for Auditor {
    fn drop(&mut self) {
        self.file.stop();
        // A panic there has been reported as the server's failure.
        _ = self.thread.take().map(JoinHandle::join);
    }
}
