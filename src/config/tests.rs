use std::time::Duration;

use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::settings::{Flow, GIB, KIB};

const HASH: &str = "$argon2id$v=19$m=19456,t=2,p=1$c29tZXNhbHRzb21lc2FsdA\
                    $Yo9tWvRmFGVPBlDSXtSfhUGbDYKdnTKKeR0bWmUvJ1E";

/// A directory of files that is also the whole of `WOMBAT_PATH`.
struct Files(TempDir);

impl Files {
    fn new(files: &[(&str, &str)]) -> Self {
        let dir = TempDir::new().unwrap();
        files.iter().for_each(|(name, text)| std::fs::write(dir.path().join(name), text).unwrap());
        Self(dir)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn load(&self, sets: &[&str]) -> Result<Loaded, ConfigError> {
        let if_present = |name| Some(self.path(name)).filter(|path| path.exists());
        let sources = Sources {
            config: if_present("tickwell.toml"),
            solcache_config: if_present("solcache"),
            sets: sets.iter().map(|&set| set.to_owned()).collect(),
            caches: Vec::new(),
        };
        sources.load_with(Some(self.0.path().as_os_str()))
    }
}

fn with_sets(sets: &[&str]) -> Result<Loaded, ConfigError> {
    Files::new(&[]).load(sets)
}

#[track_caller]
fn refusal(toml: &str) -> String {
    from_toml(toml).unwrap_err().to_string()
}

fn effective<'a>(loaded: &'a Loaded, key: &str) -> &'a Effective {
    loaded.effective.iter().find(|setting| setting.key == key).unwrap()
}

#[test]
fn nothing_given_is_the_defaults() {
    assert_eq!(from_toml("").unwrap(), Settings::default());
}

#[test]
fn what_is_shown_reads_back_the_same() {
    let sets =
        ["limits.max_payload=1500", "flow.PublishWait=1250", "vpn.desk.cache.fx.subjects=fx.*"];
    let loaded = with_sets(&sets).unwrap();
    let lines = loaded.effective.iter().map(|each| format!("{} = {}\n", each.key, each.value));
    let mut again = from_toml(&lines.collect::<String>()).unwrap();
    // The listing names the default cache's subjects, which is choosing them.
    again.vpns.get_mut("default").unwrap().cache_named_sources = true;
    assert_eq!(again, loaded.settings);
}

#[test]
fn later_sources_win_and_are_named() {
    let files = Files::new(&[
        ("solcache", "CACHE_INSTANCE_NAME old\nCACHE_LOG_LEVEL DEBUG\n"),
        ("tickwell.toml", "name = 'a.b'\n[flow]\npublish_wait = '1s'\n"),
    ]);
    let loaded = files.load(&["flow.PublishWait=70"]).unwrap();
    for (key, value, source) in [
        ("log.level", "\"debug\"", Source::File(files.path("solcache"))),
        ("name", "\"a-b\"", Source::File(files.path("tickwell.toml"))),
        ("flow.publish_wait", "\"70ms\"", Source::Flag("--set")),
        ("limits.max_payload", "\"8MiB\"", Source::Default),
    ] {
        let expected = Effective { key: key.to_owned(), value: value.to_owned(), source };
        assert_eq!(effective(&loaded, key), &expected);
    }
}

#[test]
fn every_fioranomq_spelling_is_read() {
    let settings = from_toml(
        "[flow]\nMaxConnectionBufferSize = 4096\nStoreMessageToDisk = 'no'\n\
         MaxPersistentStoreSize = -1\nDropOldestMessage = 'Yes'\n\
         IgnorePSQSizeForPersistentMessages = false\nEnablePublisherSlowdown = 'no'\n\
         PublishBackoffThreshold = 0.7\nPublishWait = 25\nMaxPublisherBlockTime = 3000\n\
         MessagePublishTimeout = '2s'\nPublishWaitTimeChunks = 4\nDupsOkBatchSize = 5",
    );
    let expected = Flow {
        max_connection_buffer_size: 4 * KIB,
        store_message_to_disk: false,
        max_persistent_store_size: None,
        drop_oldest_message: true,
        ignore_psq_size_for_persistent_messages: false,
        enable_publisher_slowdown: false,
        publish_backoff_threshold: 0.7,
        publish_wait: Duration::from_millis(25),
        max_publisher_block_time: Duration::from_secs(3),
        message_publish_timeout: Duration::from_secs(2),
        publish_wait_time_chunks: 4,
        dups_ok_batch_size: 5,
    };
    assert_eq!(settings.unwrap().vpns["default"].flow, expected);
}

#[test]
fn a_vpn_inherits_flow_but_neither_caches_nor_the_bus() {
    let settings = from_toml(
        "flow = { PublishWait = 10, dups_ok_batch_size = 3 }\ncache.fx.subjects = ['fx.>']\n\
         bus.servers = ['nats://127.0.0.1:1']\n[vpn.desk.flow]\nDupsOkBatchSize = 4",
    )
    .unwrap();
    let (default, desk) = (&settings.vpns["default"], &settings.vpns["desk"]);
    assert_eq!((desk.flow.publish_wait.as_millis(), desk.flow.dups_ok_batch_size), (10, 4));
    assert_eq!(default.bus.as_ref().unwrap().subjects, ["fx.>"]);
    assert!(desk.bus.is_none() && desk.caches.keys().eq(["md"]) && desk.cache_named_sources);
    assert!(default.caches.keys().eq(["fx"]) && !default.cache_named_sources);
}

#[test]
fn cache_flags_replace_the_default_caches_subjects() {
    let sources = Sources { caches: vec!["A.>".into(), "B.*".into()], ..Sources::default() };
    let vpn = &sources.load_with(None).unwrap().settings.vpns["default"];
    assert_eq!(vpn.caches["md"].subjects, ["A.>", "B.*"]);
    assert!(!vpn.cache_named_sources);
    let tuned = with_sets(&["cache.md.max_memory=1 gib"]).unwrap().settings;
    assert_eq!(tuned.vpns["default"].caches["md"].max_memory, GIB);
    assert!(tuned.vpns["default"].cache_named_sources);
}

#[test]
fn a_refusal_names_the_key_and_the_cause() {
    for (toml, expected) in [
        (
            "flow.publish_wiat = '1s'",
            "flow.publish_wiat: unknown key; did you mean flow.publish_wait?",
        ),
        ("max_payload = 1", "max_payload: unknown key; did you mean limits.max_payload?"),
        ("[limit]\nmax_disk = 1", "limit.max_disk: unknown key; did you mean limits.max_disk?"),
        ("[nonsense]", "nonsense: unknown key"),
        ("[users.a]\npasword = 'x'", "did you mean users.a.password?"),
        ("[users.a]", "users.a.password: is missing"),
        ("flow = 3", "flow: is a table"),
        ("[name]", "name: expected a name"),
        ("\n[flow]\npublish_wait = 50ms", "line 3, publish_wait: "),
        ("flow.publish_wait = 50", "flow.publish_wait: expected a time with its unit"),
        ("flow.PublishWait = 0", "flow.PublishWait: expected a time"),
        ("flow = { PublishWait = 1, publish_wait = '1s' }", "is also set as flow."),
        ("flow.publish_backoff_threshold = nan", "flow.publish_backoff_threshold: expected"),
        ("pools.buffer_sizes = [64, 64, 128, 256, 512]", "pools.buffer_sizes: expected five"),
        ("pools.buffer_sizes = [64, 128]", "pools.buffer_sizes: expected five"),
        ("cache.md.subjects = ['a..b']", "cache.md.subjects: \"a..b\" is not a subject pattern"),
        ("cache = { a.subjects = ['x.*'], b.subjects = ['*.y'] }", "overlaps \"x.*\" of cache.a."),
        ("cache.md.dictionary = '/no/such/file'", "cache.md.dictionary: \"/no/such/file\""),
        ("[vpn.'../up']", "vpn.\"../up\": expected a name"),
        ("[cache.'a b']", "cache.\"a b\": expected a name"),
        ("[vpn.default]", "vpn.default: the default VPN"),
        ("listen.nats = '4222'", "listen.nats: expected \"HOST:PORT\""),
        ("[tls]", "tls.cert: is missing"),
        ("bus.servers = []", "bus.servers: expected at least one"),
        ("bus = { servers = 'a:1', user = 'u' }", "bus.password: is needed with user"),
        (&format!("users.a = {{ password = '{HASH}', vpn = 'x' }}"), "users.a.vpn: there is no"),
    ] {
        assert!(refusal(toml).contains(expected), "{toml}: {}", refusal(toml));
    }
}

#[test]
fn zero_and_minus_one_mean_something_only_where_the_manual_says() {
    let zero = [
        "save_interval",
        "max_publisher_block_time",
        "stale_after",
        "publisher_timeout",
        "crossed_after",
        "arbitrate_wait",
        "price_decimals",
        "lifetime",
        "history",
        "duplicate_window",
        "threshold",
    ];
    let minus_one = [".max_disk", "max_persistent_store_size"];
    let is_quantity = |value: &str| value.trim_matches('"').starts_with(|c: char| c < ':');
    let all =
        with_sets(&["name=n", "listen={nats='off',amqp='off',http='off'}"]).unwrap().effective;
    let keys: Vec<_> = all.iter().filter(|each| is_quantity(&each.value)).collect();
    assert_eq!(keys.len(), 27);
    for Effective { key, .. } in keys {
        let huge = [&i64::MAX.to_string(), "18446744073709551615s", "99999999EiB"];
        let cases = [("0", &zero[..]), ("-1", &minus_one)].into_iter();
        for (value, accepted) in cases.chain(huge.map(|value| (value, &[][..]))) {
            match with_sets(&[&format!("{key}={value}")]) {
                Ok(_) => assert!(accepted.iter().any(|end| key.ends_with(end)), "{key}={value}"),
                Err(error) => {
                    assert!(!accepted.iter().any(|end| key.ends_with(end)), "{error}");
                    assert!(error.to_string().contains(key), "{error}");
                }
            }
        }
    }
}

#[test]
fn listening_beyond_loopback_takes_users_or_consent() {
    for open in ["0.0.0.0:1", "[::]:1", "example.org:1", "localhost.example.org:1"] {
        let listen = format!("listen.amqp={open}");
        assert!(with_sets(&[&listen]).unwrap_err().to_string().contains("allow_anonymous"));
        with_sets(&[&listen, "allow_anonymous=true"]).unwrap();
        with_sets(&[&listen, &format!("users.a.password={HASH}")]).unwrap();
    }
    with_sets(&["listen.nats=[::1]:1", "listen.amqp=localhost:1", "listen.http=OFF"]).unwrap();
}

#[test]
fn secrets_are_in_no_listing_note_or_error() {
    let toml = format!(
        "users.a.password = '{HASH}'\n[bus]\nservers = ['nats://u:hunter2@h:1']\n\
         user = 'u'\npassword = 'hunter2'\ntoken = 'hunter2'"
    );
    let files = Files::new(&[
        ("tickwell.toml", &toml),
        ("solcache", "SESSION_PASSWORD hunter2"),
        ("mama.properties", "mama.solace.transport.t.session_password=hunter2"),
    ]);
    let mut shown = format!("{:?}", files.load(&[]).unwrap());
    for bad in [
        "users.a.password = 'hunter2'",
        "users.a.password = hunter2",
        "users.a.password = \"hunter2",
        "users.a.password 'hunter2='",
        "bus.servers = ['ftp://u:hunter2@h']",
        "tls.cert = '-----BEGIN PRIVATE KEY-----hunter2'",
    ] {
        shown += &refusal(bad);
    }
    assert!(!shown.contains("hunter2") && !shown.contains("argon2id$"), "{shown}");
}

#[test]
fn mama_properties_sets_every_cache_unless_overridden() {
    let properties = "\u{feff}mama.solace.cacheplugin.update.update_before_initial = CACHE\r\n\
                      mama.solace.cacheplugin.submsg_field_alg merge\r\n\
                      mama.solace.cacheplugin.A.dictionary.filename=a.dict\r\n\
                      mama.solace.cacheplugin.dictionary.B.filename=a.dict\r\n\
                      mama.solace.cacheplugin.dictionary.filename.C=a.dict\r\n\
                      mama.solace.cacheplugin.other=1\r\n";
    let files = Files::new(&[("mama.properties", properties), ("a.dict", ""), ("dictionary", "")]);
    let loaded = files.load(&["vpn.desk.cache.fx.submsg_field_alg=replace"]).unwrap();
    let vpns = &loaded.settings.vpns;
    let (md, fx) = (&vpns["default"].caches["md"], &vpns["desk"].caches["fx"]);
    assert!(md.cache_update_before_initial && md.merge_submessages);
    assert!(fx.cache_update_before_initial && !fx.merge_submessages);
    assert_eq!(md.dictionary, Some(files.path("dictionary")));
    let by_source = ["A", "B", "C"].map(|source| (source.to_owned(), files.path("a.dict")));
    assert_eq!(md.source_dictionaries, by_source.into());
    assert!(vpns["default"].cache_named_sources);
    assert!(loaded.notes[0].ends_with("ignored mama.solace.cacheplugin.other"));
}

#[test]
fn only_the_first_mama_properties_on_the_path_counts() {
    let first = Files::new(&[("mama.properties", "mama.solace.cacheplugin.dictionary.filename=d")]);
    let second = Files::new(&[
        ("mama.properties", "mama.solace.cacheplugin.submsg_field_alg=merge"),
        ("d", ""),
    ]);
    let path = std::env::join_paths([&first.path("absent"), first.0.path(), second.0.path()]);
    let loaded = Sources::default().load_with(Some(&path.unwrap())).unwrap();
    let cache = &loaded.settings.vpns["default"].caches["md"];
    assert_eq!(
        (cache.dictionary.clone(), cache.merge_submessages),
        (Some(second.path("d")), false)
    );
    let missing = first.load(&[]).unwrap_err().to_string();
    assert!(missing.contains("mama.solace.cacheplugin.dictionary.filename: \"d\""), "{missing}");
}

#[test]
fn a_cache_instances_file_is_read_as_people_save_it() {
    let text = "\u{feff}# sizes\r\n\r\nGLOBAL_DBQUANTA_SIZE_0 100\r\n  global_dbquanta_size_4\t99999 # big\r\n\
                CACHE_INSTANCE_NAME \"ny.1\"\r\nCACHE_LOG_LEVEL = NOTICE\r\nSESSION_HOST h\r\nGLOBAL_DBQUANTA_SIZE_5 1";
    let loaded = Files::new(&[("solcache", text), ("mama.properties", "")]).load(&[]).unwrap();
    let mut sizes = Settings::default().buffer_sizes;
    (sizes[0], sizes[4]) = (100, 99_999);
    assert_eq!((loaded.settings.name.as_str(), loaded.settings.buffer_sizes), ("ny-1", sizes));
    assert!(loaded.notes[0].ends_with("ignored SESSION_HOST, GLOBAL_DBQUANTA_SIZE_5"));
    for (line, key) in [
        ("GLOBAL_DBQUANTA_SIZE_1 many", "GLOBAL_DBQUANTA_SIZE_1"),
        ("GLOBAL_DBQUANTA_SIZE_0 9999999", "GLOBAL_DBQUANTA_SIZE_0"),
        ("CACHE_LOG_LEVEL LOUD", "CACHE_LOG_LEVEL"),
        ("C\0A\0C\0H\0E\0", "UTF-8"),
    ] {
        let error = Files::new(&[("solcache", line)]).load(&[]).unwrap_err().to_string();
        assert!(error.contains(key), "{error}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(256))]
    #[test]
    fn no_text_makes_a_reader_panic(
        text in r#"(flow|cache|vpn|users|name|GLOBAL_DBQUANTA_SIZE_|\$\(|[.=:#!"\[\]{}\\ \n\r0-9aé)-]){0,24}"#,
    ) {
        fuzz(text.as_bytes());
    }
}
