//! Which certificates a command accepts from a node.

use std::{path::PathBuf, sync::Arc};

use tokio_rustls::rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use crate::http::tls::{certificates, provider};

pub(crate) enum Trust {
    /// For a client that speaks only plain HTTP.
    Nobody,
    /// The authorities that the operating system trusts.
    System,
    /// The authorities in a PEM file.
    Authorities(PathBuf),
    /// The certificate that the node's own configuration names. That file gives an address to
    /// listen at, which is seldom a name in the certificate.
    Exactly(PathBuf),
}

impl Trust {
    pub(super) fn tls_config(&self) -> Result<ClientConfig, String> {
        let provider = provider();
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?;
        let builder = match self {
            Self::Nobody => builder.with_root_certificates(RootCertStore::empty()),
            Self::System => builder.with_root_certificates(
                usable(rustls_native_certs::load_native_certs().certs)
                    .ok_or("this system has no trusted certificates; give --ca-file")?,
            ),
            Self::Authorities(file) => builder.with_root_certificates(
                usable(certificates(file)?)
                    .ok_or_else(|| format!("{file:?} has no certificate that can be used"))?,
            ),
            Self::Exactly(file) => {
                let certificate = certificates(file)?.swap_remove(0);
                let pinned = Arc::new(PinnedVerifier { certificate, algorithms });
                builder.dangerous().with_custom_certificate_verifier(pinned)
            }
        };
        Ok(builder.with_no_client_auth())
    }
}

/// `None` if there is not one that rustls can use.
fn usable(authorities: Vec<CertificateDer<'_>>) -> Option<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(authorities);
    (!store.is_empty()).then_some(store)
}

/// Accepts one certificate, from a server that proves that it has the key.
#[derive(Debug)]
struct PinnedVerifier {
    certificate: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinnedVerifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if shown[..] != self.certificate[..] {
            let cause = "its certificate is not the one in http.tls_certificate_file; if that was \
                         renewed, restart the node";
            return Err(Error::General(cause.into()));
        }
        Ok(ServerCertVerified::assertion())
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
