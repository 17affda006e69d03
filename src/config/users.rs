//! The keys of `[users.NAME]`.

use std::collections::BTreeMap;

use super::section::Section;
use super::values::{self, List, pattern, switch};
use crate::settings::{DEFAULT_VPN, Proof, Secret, User};

pub fn read(root: &Section, no_auth_user: Option<&str>) -> BTreeMap<String, User> {
    let tables = root.table("users");
    let vpns = root.table("vpn").names();
    let mut users = BTreeMap::new();
    let mut owners = BTreeMap::new();
    for name in tables.names() {
        // HTTP's Basic authentication ends the name at the first colon.
        if name.is_empty() || name.contains(|c: char| c == ':' || c.is_control()) {
            tables.refuse(&name, "a user's name cannot be empty, or hold a colon or control code");
        }
        let table = tables.table(&name);
        let user = user(&table);
        if user.vpn != DEFAULT_VPN && !vpns.contains(&user.vpn) {
            table.refuse("vpn", format!("there is no [vpn.{}]", user.vpn));
        }
        // A token or an nkey comes with no name, so it alone must tell whose it is.
        let mut claim = |key, text: &String| {
            if let Some(owner) = owners.insert(text.clone(), name.clone()) {
                table.refuse(key, format!("is also that of the user {owner:?}"));
            }
        };
        match &user.proof {
            Some(Proof::Token(Secret(digest))) => claim("token", digest),
            Some(Proof::Nkey(key)) => claim("nkey", key),
            None if no_auth_user != Some(&name) => {
                table.refuse("password", "is missing; a user has a password, a token or an nkey");
            }
            Some(Proof::Password(_)) | None => {}
        }
        users.insert(name, user);
    }
    if let Some(name) = no_auth_user.filter(|name| !users.contains_key(*name)) {
        root.refuse("no_auth_user", format!("there is no user {name:?}"));
    }
    users
}

fn user(table: &Section) -> User {
    User {
        proof: proof(table),
        vpn: table.or("vpn", values::name(), DEFAULT_VPN.to_owned()),
        publish: table.or("publish", List(pattern()), User::all_subjects()),
        subscribe: table.or("subscribe", List(pattern()), User::all_subjects()),
        deny: table.or("deny", List(pattern()), Vec::new()),
        admin: table.or("admin", switch(), false),
    }
}

fn proof(table: &Section) -> Option<Proof> {
    let mut given =
        ["password", "token", "nkey"].into_iter().filter(|key| table.given(key).is_some());
    if let (Some(first), Some(second)) = (given.next(), given.next()) {
        table.refuse(second, format!("cannot go with {first}; a user has one of the two"));
    }
    let password = table.optional("password", &values::password_hash()).map(Proof::Password);
    let token = table.optional("token", &values::token_digest()).map(Proof::Token);
    let nkey = table.optional("nkey", &values::public_nkey()).map(Proof::Nkey);
    password.or(token).or(nkey)
}
