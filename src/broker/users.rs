//! The users, and which of them a client's credentials prove it to be.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use argon2::{Argon2, PasswordVerifier};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use tokio::sync::Semaphore;

use super::access::{Account, Rights};
use crate::settings::{DEFAULT_VPN, Proof, Secret, Settings};

/// What a client shows to get in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Credentials<'a> {
    None,
    /// A token may stand in the password's place, under its user's name or none.
    Password {
        user: &'a str,
        password: &'a str,
    },
    Token(&'a str),
    /// `signature` is of the `nonce` that this connection was given, in base64.
    Nkey {
        key: &'a str,
        signature: &'a str,
        nonce: &'a str,
    },
    Jwt,
}

impl<'a> Credentials<'a> {
    pub fn password(user: &'a str, password: &'a str) -> Self {
        match (user, password) {
            ("", "") => Self::None,
            ("", token) => Self::Token(token),
            _ => Self::Password { user, password },
        }
    }

    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Password { .. } => "password",
            Self::Token(_) => "token",
            Self::Nkey { .. } => "nkey",
            Self::Jwt => "jwt",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoginRefused {
    /// The same for an unknown user as for a wrong password.
    #[error("wrong user or password")]
    Wrong,
    #[error("JWTs are not supported; use a password, a token or an nkey")]
    Jwt,
    #[error("the audit file cannot be written")]
    Unaudited,
}

/// A token as the settings hold it, after `sha256:`.
pub fn token_digest(token: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, token.as_bytes());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// An account, and the way into it.
struct Login {
    account: Arc<Account>,
    proof: Option<Proof>,
    /// A keyed digest of the password, once argon2 has accepted it.
    verified: OnceLock<[u64; 2]>,
}

impl Login {
    fn new(account: Arc<Account>, proof: Option<Proof>) -> Arc<Self> {
        Arc::new(Self { account, proof, verified: OnceLock::new() })
    }

    fn password_hash(&self) -> Option<&Secret> {
        if let Some(Proof::Password(hash)) = &self.proof { Some(hash) } else { None }
    }
}

#[derive(Default)]
struct Directory {
    by_name: BTreeMap<String, Arc<Login>>,
    by_token_digest: HashMap<String, Arc<Account>>,
    by_nkey: HashMap<String, Arc<Account>>,
    /// Whom a client with no login is. With no users, that is an admin with the empty name.
    guest: Option<Arc<Account>>,
}

pub struct Users {
    directory: ArcSwap<Directory>,
    keys: [RandomState; 2],
    /// Each check of a password takes a core and tens of MiB.
    checks: Arc<Semaphore>,
}

impl Users {
    pub fn new(settings: &Settings) -> Self {
        let checks = Arc::new(Semaphore::new(2));
        let users = Self { directory: ArcSwap::default(), keys: Default::default(), checks };
        users.replace(settings);
        users
    }

    /// Takes over a new list. Accounts that stay keep their identity, and get the new rights.
    pub fn replace(&self, settings: &Settings) {
        let old = self.directory.load_full();
        let mut new = Directory::default();
        let guest = settings.no_auth_user.as_ref();
        let former_guest =
            old.guest.as_ref().map(|old| &old.name).filter(|&old| Some(old) != guest);
        for (name, user) in &settings.users {
            let rights = Rights::of(user);
            let kept = old.by_name.get(name).filter(|old| {
                old.proof == user.proof && old.account.vpn == user.vpn && former_guest != Some(name)
            });
            let login = kept.cloned().unwrap_or_else(|| {
                Login::new(Account::new(name, &user.vpn, rights.clone()), user.proof.clone())
            });
            let account = &login.account;
            if **account.rights.load() != rights {
                account.rights.store(Arc::new(rights));
                account.revision.fetch_add(1, Relaxed);
            }
            match &user.proof {
                Some(Proof::Token(Secret(digest))) => {
                    new.by_token_digest.insert(digest.clone(), account.clone());
                }
                Some(Proof::Nkey(key)) => _ = new.by_nkey.insert(key.clone(), account.clone()),
                Some(Proof::Password(_)) | None => {}
            }
            new.by_name.insert(name.clone(), login);
        }
        if settings.users.is_empty() {
            let anyone = || Login::new(Account::unrestricted(DEFAULT_VPN), None);
            new.by_name.insert(String::new(), old.by_name.get("").cloned().unwrap_or_else(anyone));
        }
        new.guest =
            new.by_name.get(guest.map_or("", |name| name)).map(|login| login.account.clone());
        for (name, login) in &old.by_name {
            if !new.by_name.get(name).is_some_and(|kept| Arc::ptr_eq(kept, login)) {
                login.account.revoked.store(true, Relaxed);
            }
        }
        self.directory.store(Arc::new(new));
    }

    pub fn account(&self, name: &str) -> Option<Arc<Account>> {
        self.directory.load().by_name.get(name).map(|login| login.account.clone())
    }

    pub fn are_configured(&self) -> bool {
        !self.directory.load().by_name.contains_key("")
    }

    pub fn admit_guests(&self) -> bool {
        self.directory.load().guest.is_some()
    }

    /// The user that credentials claim to be, if there is such a user. Any other name is left
    /// unsaid, as people type passwords into its box.
    pub fn claimed_by(&self, credentials: Credentials<'_>) -> Option<Arc<Account>> {
        match credentials {
            Credentials::Password { user, .. } => self.account(user),
            Credentials::Nkey { key, .. } => self.directory.load().by_nkey.get(key).cloned(),
            Credentials::None | Credentials::Token(_) | Credentials::Jwt => None,
        }
    }

    pub async fn check(&self, credentials: Credentials<'_>) -> Result<Arc<Account>, LoginRefused> {
        let directory = self.directory.load_full();
        let by_token = |token| directory.by_token_digest.get(&token_digest(token)).cloned();
        let account = match credentials {
            _ if directory.by_name.contains_key("") => directory.guest.clone(),
            Credentials::None => directory.guest.clone(),
            Credentials::Token(token) => by_token(token),
            Credentials::Password { user, password } => match by_token(password) {
                Some(account) if account.name == user => Some(account),
                _ => self.check_password(&directory, user, password).await,
            },
            Credentials::Nkey { key, signature, nonce } => {
                directory.by_nkey.get(key).filter(|_| has_signed(key, nonce, signature)).cloned()
            }
            Credentials::Jwt => return Err(LoginRefused::Jwt),
        };
        account.ok_or(LoginRefused::Wrong)
    }

    async fn check_password(
        &self,
        directory: &Directory,
        user: &str,
        password: &str,
    ) -> Option<Arc<Account>> {
        let login = directory.by_name.get(user).filter(|login| login.password_hash().is_some());
        let digest = self.keys.each_ref().map(|key| key.hash_one(password));
        let is_known = || login.is_some_and(|login| login.verified.get() == Some(&digest));
        if !is_known() {
            let permit = self.checks.clone().acquire_owned().await.ok()?;
            if !is_known() {
                // An unknown user costs a check too, so that timing does not tell which names exist.
                let mut candidates = login.into_iter().chain(directory.by_name.values());
                let hash = candidates.find_map(|login| login.password_hash())?.clone();
                let password = password.to_owned();
                let check = tokio::task::spawn_blocking(move || {
                    let _permit = permit;
                    Argon2::default().verify_password(password.as_bytes(), hash.0.as_str())
                });
                check.await.ok()?.ok()?;
                _ = login?.verified.set(digest);
            }
        }
        Some(login?.account.clone())
    }
}

/// Clients differ in their base64 alphabet, and nats-server takes both.
fn has_signed(key: &str, nonce: &str, signature: &str) -> bool {
    let signature =
        BASE64_URL_SAFE_NO_PAD.decode(signature).or_else(|_| BASE64_STANDARD.decode(signature));
    let (Ok(key), Ok(signature)) = (nkeys::KeyPair::from_public_key(key), signature) else {
        return false;
    };
    !nonce.is_empty() && key.verify(nonce.as_bytes(), &signature).is_ok()
}
