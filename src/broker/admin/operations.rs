//! The requests on `$TICKWELL.<operation>`, which the commands make.

use serde::Deserialize;
use serde_json::json;

use super::{Admin, read_body};
use crate::broker::refusal::Refusal;
use crate::broker::report::MAX_PAGE;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Target {
    pattern: String,
    name: String,
    from: u64,
}

pub fn answer(admin: &Admin, operation: &str, body: &[u8]) -> Result<Vec<u8>, Refusal> {
    let target = || read_body::<Target>(body);
    let answer = match operation {
        "stats" => json!(admin.stats()),
        "sessions" => json!(
            admin.sessions(None, Default::default()).iter().take(MAX_PAGE).collect::<Vec<_>>()
        ),
        "pools" => json!(admin.pools()),
        "instances" => json!(admin.instances()),
        "durables" => json!(admin.durables()),
        "durables.delete" => {
            admin.delete_durable(&target()?.name)?;
            json!({"deleted": 1})
        }
        "durables.retry" => {
            let name = Some(target()?.name).filter(|name| !name.is_empty());
            json!(admin.retry_dead_letters(name.as_deref())?)
        }
        "drain" => {
            admin.drain()?;
            json!({"draining": admin.vpn.resources.node_name})
        }
        "images" => json!(admin.images(&read_body(body)?)?),
        "images.delete" => json!({"deleted": admin.delete_images(&target()?.pattern)?}),
        "images.export" => {
            let Target { pattern, from, .. } = target()?;
            json!(admin.export(&pattern, from)?)
        }
        "images.restore" => json!(admin.restore(body)?),
        _ => return Err(Refusal::NotFound("operation")),
    };
    Ok(answer.to_string().into_bytes())
}
