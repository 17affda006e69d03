//! Questions to history. They take their turn off the routing threads by themselves.

use super::Admin;
use crate::broker::history::{PastImage, Question, Search};
use crate::broker::refusal::Refusal;
use crate::moment::Moment;
use crate::subject;

impl Admin {
    pub async fn image_at(&self, subject: &[u8], at: Moment) -> Result<PastImage, Refusal> {
        self.check_subject(subject)?;
        let image = PastImage::new(&self.vpn.routing.shared, subject, at)?;
        self.vpn.resources.history_readers.finish(image, PastImage::step).await
    }

    pub async fn search_history(
        &self,
        subject: &[u8],
        question: &Question,
    ) -> Result<Search, Refusal> {
        self.check_subject(subject)?;
        let search = Search::new(&self.vpn.routing.shared, subject, question)?;
        self.vpn.resources.history_readers.finish(search, Search::step).await
    }

    fn check_subject(&self, subject: &[u8]) -> Result<(), Refusal> {
        if !subject::is_literal(subject) {
            Err(Refusal::BadRequest(
                "history is asked about one subject; $SUB with from takes a pattern".into(),
            ))
        } else if !self.account.rights.load().may_hear(subject) {
            Err(Refusal::NotPermitted)
        } else {
            Ok(())
        }
    }
}
