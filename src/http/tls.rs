//! Certificates and keys from PEM files. No error quotes a file, since it may hold a key.

use std::{fs::File, io::Read, path::Path, sync::Arc};

use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        Error, ServerConfig,
        crypto::{CryptoProvider, ring},
        pki_types::{
            CertificateDer, PrivateKeyDer,
            pem::{self, PemObject},
        },
    },
};

use crate::{codec::text, config::HttpConfig};

/// Some twenty times a system's whole list of authorities.
const FILE_BYTES_MAX: u64 = 4 * 1024 * 1024;

/// Passed to each configuration, since the process-wide one is the host application's to choose.
#[allow(deprecated, reason = "for its lack of post-quantum key exchange; peers need ring anyway")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// `None` if the settings ask for no TLS.
pub(super) fn acceptor(config: &HttpConfig) -> Result<Option<TlsAcceptor>, String> {
    let (chain_file, key_file) = match (&config.tls_certificate_file, &config.tls_key_file) {
        (Some(chain), Some(key)) => (chain, key),
        (None, None) => return Ok(None),
        _ => return Err("set both http.tls_certificate_file and http.tls_key_file".into()),
    };
    let chain =
        certificates(chain_file).map_err(|why| format!("`http.tls_certificate_file`: {why}"))?;
    let key = key(key_file).map_err(|why| format!("`http.tls_key_file`: {why}"))?;
    let built = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|it| it.with_no_client_auth().with_single_cert(chain, key));
    let mut server = built.map_err(|error| match error {
        Error::InconsistentKeys(_) => format!(
            "`http.tls_key_file`: {key_file:?} is not the key of the first certificate in \
             {chain_file:?}"
        ),
        _ => format!("cannot serve TLS with {chain_file:?} and {key_file:?}: {error}"),
    })?;
    server.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Some(Arc::new(server).into()))
}

/// At least one.
pub(crate) fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_slice_iter(&read(file)?).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(format!("{file:?} has no certificate in PEM")),
        Ok(found) => Ok(found),
        Err(_) => Err(damaged(file)),
    }
}

fn key(file: &Path) -> Result<PrivateKeyDer<'static>, String> {
    let pem = read(file)?;
    PrivateKeyDer::from_pem_slice(&pem).map_err(|error| match error {
        _ if String::from_utf8_lossy(&pem).contains("ENCRYPTED") => {
            format!("the key in {file:?} has a passphrase; `openssl pkey` removes it")
        }
        pem::Error::NoItemsFound => format!("{file:?} has no private key in PEM"),
        _ => damaged(file),
    })
}

fn damaged(file: &Path) -> String {
    format!("the PEM in {file:?} is damaged or cut short")
}

fn read(file: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|it| it.take(FILE_BYTES_MAX).read_to_end(&mut bytes))
        .map_err(|cause| format!("cannot read {file:?}: {cause}"))?;
    // What is no text may still have PEM in it, such as behind a comment in another encoding.
    Ok(text::decode(&bytes).map_or(bytes, String::into_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_is_read_in_any_encoding_that_a_byte_order_mark_announces() {
        let made = rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap();
        let marked = format!("\u{feff}{}", made.cert.pem());
        let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("node.pem");
        for bytes in [marked.into_bytes(), utf16] {
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(certificates(&file), Ok(vec![made.cert.der().clone()]));
        }
    }
}
