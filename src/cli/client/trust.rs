//! Which certificates a command accepts from a node.

use std::{
    env, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio_rustls::{
    TlsConnector,
    rustls::{
        CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore,
        SignatureScheme,
        client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        crypto::{self, WebPkiSupportedAlgorithms},
        pki_types::{CertificateDer, ServerName, UnixTime},
    },
};

use crate::http::tls::{certificates, provider};

/// Where Debian, Red Hat, SUSE, and macOS and the BSDs keep their authorities.
const SYSTEM_FILES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub(super) enum Trust {
    System,
    Authorities(PathBuf),
    /// The certificate that the node's own configuration names. That file gives an address to
    /// listen at, which is seldom a name in the certificate.
    Exactly(PathBuf),
}

impl Trust {
    pub(super) fn connector(self) -> Result<TlsConnector, String> {
        let provider = provider();
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?;
        let builder = match self {
            Self::System => builder.with_root_certificates(authorities(&system_file()?)?),
            Self::Authorities(file) => builder.with_root_certificates(authorities(&file)?),
            Self::Exactly(file) => {
                let certificate = certificates(&file)?.swap_remove(0);
                let pinned = Arc::new(Pinned { certificate, algorithms });
                builder.dangerous().with_custom_certificate_verifier(pinned)
            }
        };
        Ok(Arc::new(builder.with_no_client_auth()).into())
    }
}

/// What to try after a handshake has failed.
pub(super) fn advice(error: &io::Error) -> &'static str {
    use CertificateError::{ApplicationVerificationFailure, NotValidForNameContext, Other};
    match error.get_ref().and_then(|cause| cause.downcast_ref::<Error>()) {
        Some(Error::InvalidCertificate(ApplicationVerificationFailure)) => {
            "its certificate is not the one in http.tls_certificate_file; if that was renewed, \
             restart the node"
        }
        Some(Error::InvalidCertificate(NotValidForNameContext { .. })) => {
            "give --url a name that the certificate has"
        }
        Some(Error::InvalidCertificate(Other(_))) => {
            "a node's own certificate must have a subjectAltName, and must not say CA:TRUE"
        }
        Some(Error::InvalidCertificate(_)) => {
            "give --ca-file the authority that signed the node's certificate, which must be current"
        }
        _ => "if the node has no http.tls_certificate_file, use http://",
    }
}

fn system_file() -> Result<PathBuf, &'static str> {
    let usual = || SYSTEM_FILES.into_iter().map(PathBuf::from).find(|file| file.exists());
    let file = env::var_os("SSL_CERT_FILE").map(PathBuf::from).or_else(usual);
    file.ok_or("this system has no file of trusted certificates; give --ca-file")
}

fn authorities(file: &Path) -> Result<RootCertStore, String> {
    let mut store = RootCertStore::empty();
    match store.add_parsable_certificates(certificates(file)?) {
        (0, _) => Err(format!("{file:?} has no certificate that can be used")),
        _ => Ok(store),
    }
}

/// Accepts one certificate, from a server that proves that it has the key.
#[derive(Debug)]
struct Pinned {
    certificate: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match shown[..] == self.certificate[..] {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
