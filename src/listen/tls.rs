//! The certificate that every listener presents.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::settings;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// The parser's own words are left out, as they may quote a key.
    #[error("tls.{0}: {1:?} holds no {0} in PEM form")]
    NotPem(&'static str, PathBuf),
    #[error("tls.{0}: cannot read {1:?}: {2}")]
    Io(&'static str, PathBuf, std::io::Error),
    #[error("tls: the certificate and key cannot be used: {0}")]
    Unusable(#[from] rustls::Error),
}

#[derive(Default)]
pub struct Tls(ArcSwapOption<Loaded>);

/// The `[tls]` settings, with their files read.
pub struct Loaded {
    config: Arc<ServerConfig>,
    handshake_first: bool,
}

impl Tls {
    pub fn load(files: &settings::Tls) -> Result<Arc<Loaded>, TlsError> {
        let read =
            |what, path: &Path| std::fs::read(path).map_err(|e| TlsError::Io(what, path.into(), e));
        let chain: Result<Vec<_>, _> =
            CertificateDer::pem_slice_iter(&read("cert", &files.cert)?).collect();
        let chain = chain.ok().filter(|chain| !chain.is_empty());
        let chain = chain.ok_or_else(|| TlsError::NotPem("cert", files.cert.clone()))?;
        let key = PrivateKeyDer::from_pem_slice(&read("key", &files.key)?);
        let key = key.map_err(|_| TlsError::NotPem("key", files.key.clone()))?;
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
        let provider = rustls::crypto::ring::default_provider();
        let builder = ServerConfig::builder_with_provider(provider.into());
        let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
        let config = Arc::new(builder.with_single_cert(chain, key)?);
        Ok(Arc::new(Loaded { config, handshake_first: files.handshake_first }))
    }

    /// Takes effect for new connections.
    pub fn set(&self, loaded: Option<Arc<Loaded>>) {
        self.0.store(loaded);
    }

    /// `None` when TLS is off.
    pub fn acceptor(&self) -> Option<TlsAcceptor> {
        self.0.load().as_ref().map(|loaded| loaded.config.clone().into())
    }

    /// Whether NATS clients start TLS before they are sent INFO.
    pub fn is_handshake_first(&self) -> bool {
        self.0.load().as_ref().is_some_and(|loaded| loaded.handshake_first)
    }
}
