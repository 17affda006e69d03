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
pub struct Tls(ArcSwapOption<ServerConfig>);

impl Tls {
    pub fn load(files: &settings::Tls) -> Result<Arc<ServerConfig>, TlsError> {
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
        Ok(Arc::new(builder.with_single_cert(chain, key)?))
    }

    /// Takes effect for new connections.
    pub fn set(&self, config: Option<Arc<ServerConfig>>) {
        self.0.store(config);
    }

    /// `None` when TLS is off.
    pub fn acceptor(&self) -> Option<TlsAcceptor> {
        self.0.load_full().map(TlsAcceptor::from)
    }
}
