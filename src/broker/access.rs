//! Who may do what. Every way into the broker asks here.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use argon2::{Argon2, PasswordVerifier};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::reserved::{EVENT_PREFIX, RECAP_PREFIX};
use crate::settings::{DEFAULT_VPN, Secret, User};
use crate::subject::{covers, overlap};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rights {
    publish: Vec<String>,
    subscribe: Vec<String>,
    pub admin: bool,
}

/// How much of a pattern a user may hear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grant {
    All,
    /// Each message must be checked.
    Part,
    Nothing,
}

impl Rights {
    fn everything() -> Self {
        Self { publish: vec![">".into()], subscribe: vec![">".into()], admin: true }
    }

    fn of(user: &User) -> Self {
        Self { publish: user.publish.clone(), subscribe: user.subscribe.clone(), admin: user.admin }
    }

    #[inline]
    pub fn may_publish(&self, subject: &[u8]) -> bool {
        self.publish.iter().any(|right| right == ">" || covers(right.as_bytes(), subject))
    }

    pub fn may_hear(&self, subject: &[u8]) -> bool {
        self.grant(subject) == Grant::All
    }

    /// Patterns that together match just those subjects of `pattern` that it may hear.
    pub fn audible_part(&self, pattern: &str) -> Vec<String> {
        let rights =
            self.subscribe.iter().filter(|right| overlap(right.as_bytes(), pattern.as_bytes()));
        rights.map(|right| crate::subject::combine(right, pattern, false)).collect()
    }

    pub fn grant(&self, pattern: &[u8]) -> Grant {
        let (rights, pattern) = match pattern.strip_prefix(RECAP_PREFIX) {
            Some(subjects) => (&self.publish, subjects),
            None if !pattern.starts_with(EVENT_PREFIX) => (&self.subscribe, pattern),
            None => return if self.admin { Grant::All } else { Grant::Nothing },
        };
        if rights.iter().any(|right| covers(right.as_bytes(), pattern)) {
            Grant::All
        } else if rights.iter().any(|right| overlap(right.as_bytes(), pattern)) {
            Grant::Part
        } else {
            Grant::Nothing
        }
    }
}

/// A user, as shared by all its connections.
pub struct Account {
    /// Empty when there are no users.
    pub name: String,
    pub vpn: String,
    pub rights: ArcSwap<Rights>,
    /// Rises when a reload changes the rights.
    pub revision: AtomicU64,
    /// A reload removed the user, or changed its password or VPN.
    pub revoked: AtomicBool,
    hash: Secret,
    /// A keyed digest of the password, once argon2 has accepted it.
    verified: OnceLock<[u64; 2]>,
}

impl Account {
    fn new(name: &str, vpn: &str, rights: Rights, hash: Secret) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            vpn: vpn.into(),
            rights: ArcSwap::from_pointee(rights),
            revision: AtomicU64::new(0),
            revoked: AtomicBool::new(false),
            hash,
            verified: OnceLock::new(),
        })
    }

    /// An admin with every right: anyone while there are no users, and the broker's own parts.
    pub fn unrestricted(vpn: &str) -> Arc<Self> {
        Self::new("", vpn, Rights::everything(), Secret(String::new()))
    }
}

/// The same for an unknown user as for a wrong password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("wrong user or password")]
pub struct LoginRefused;

pub struct Users {
    /// With no users, the one account has the empty name.
    accounts: Mutex<BTreeMap<String, Arc<Account>>>,
    keys: [RandomState; 2],
    /// Each check takes a core and tens of MiB.
    checks: Arc<Semaphore>,
}

impl Users {
    pub fn new(users: &BTreeMap<String, User>) -> Self {
        let checks = Arc::new(Semaphore::new(2));
        let all = Self { accounts: Mutex::default(), keys: Default::default(), checks };
        all.replace(users);
        all
    }

    /// Takes over a new list. Accounts that stay keep their identity, and get the new rights.
    pub fn replace(&self, users: &BTreeMap<String, User>) {
        let mut accounts = self.accounts.lock();
        let mut old = std::mem::take(&mut *accounts);
        for (name, user) in users {
            let rights = Rights::of(user);
            let same = old.get(name).is_some_and(|a| a.hash == user.password && a.vpn == user.vpn);
            let account = same.then(|| old.remove(name)).flatten().unwrap_or_else(|| {
                Account::new(name, &user.vpn, rights.clone(), user.password.clone())
            });
            if **account.rights.load() != rights {
                account.rights.store(Arc::new(rights));
                account.revision.fetch_add(1, Relaxed);
            }
            accounts.insert(name.clone(), account);
        }
        if users.is_empty() {
            let anyone = old.remove("").unwrap_or_else(|| Account::unrestricted(DEFAULT_VPN));
            accounts.insert(String::new(), anyone);
        }
        old.values().for_each(|account| account.revoked.store(true, Relaxed));
    }

    pub fn account(&self, name: &str) -> Option<Arc<Account>> {
        self.accounts.lock().get(name).cloned()
    }

    pub fn required(&self) -> bool {
        !self.accounts.lock().contains_key("")
    }

    pub async fn login(&self, name: &str, password: &str) -> Result<Arc<Account>, LoginRefused> {
        let (account, any) = {
            let accounts = self.accounts.lock();
            if let Some(anyone) = accounts.get("") {
                return Ok(anyone.clone());
            }
            (accounts.get(name).cloned(), accounts.values().next().cloned())
        };
        let digest = self.keys.each_ref().map(|key| key.hash_one(password));
        let known = || account.clone().filter(|account| account.verified.get() == Some(&digest));
        if let Some(account) = known() {
            return Ok(account);
        }
        let permit = self.checks.clone().acquire_owned().await.or(Err(LoginRefused))?;
        if let Some(account) = known() {
            return Ok(account);
        }
        // An unknown user costs a check too, so that timing does not tell which names exist.
        let (checked, password) =
            (account.clone().or(any).ok_or(LoginRefused)?, password.to_owned());
        let check = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            Argon2::default().verify_password(password.as_bytes(), checked.hash.0.as_str()).is_ok()
        });
        let matches = check.await.unwrap_or(false);
        let account = account.filter(|_| matches).ok_or(LoginRefused)?;
        _ = account.verified.set(digest);
        Ok(account)
    }
}
