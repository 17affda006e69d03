//! Asking the other nodes how many of their own durables have stored a persistent message.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;

use crate::broker::durable::Answer;
use crate::clock::Nanos;

/// Begins the last token of the inbox on which a question is answered. Its number follows.
pub const TOKEN_START: &str = "q";
/// Past this, publishers are told of this node's durables alone.
const MAX_OPEN: usize = 1 << 18;

#[derive(Default)]
pub struct Questions(Mutex<Open>);

#[derive(Default)]
struct Open {
    by_number: BTreeMap<u64, Question>,
    last_number: u64,
}

struct Question {
    answer: Arc<Answer>,
    nodes_left: usize,
    deadline: Nanos,
}

impl Questions {
    /// Holds `answer` back until `nodes` have spoken, or until `deadline`. `None` if too many are open.
    pub fn ask(&self, answer: &Arc<Answer>, nodes: usize, deadline: Nanos) -> Option<u64> {
        let Open { by_number, last_number } = &mut *self.0.lock();
        (by_number.len() < MAX_OPEN).then(|| {
            *last_number += 1;
            by_number.insert(
                *last_number,
                Question { answer: answer.clone(), nodes_left: nodes, deadline },
            );
            *last_number
        })
    }

    /// Takes a node's confirmation. An error counts for no durable.
    pub fn hear(&self, number: u64, confirmation: &[u8]) {
        #[derive(Deserialize)]
        struct Confirmation {
            durables: u32,
        }
        let mut open = self.0.lock();
        let Some(question) = open.by_number.get_mut(&number) else { return };
        if let Ok(Confirmation { durables }) = serde_json::from_slice(confirmation) {
            question.answer.note_elsewhere(durables as usize);
        }
        question.nodes_left -= 1;
        if question.nodes_left == 0 {
            let question = open.by_number.remove(&number);
            drop(open);
            question.into_iter().for_each(|question| question.answer.release());
        }
    }

    pub fn expire(&self, now: Nanos) {
        let next = || {
            Some(
                self.0
                    .lock()
                    .by_number
                    .first_entry()
                    .filter(|it| it.get().deadline <= now)?
                    .remove(),
            )
        };
        std::iter::from_fn(next).for_each(|question| question.answer.release());
    }
}
