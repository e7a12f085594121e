//! TLS's failures in an operator's words. "It" is the peer.

use rustls::{AlertDescription as Alert, CertificateError as Fault, Error};

use crate::VARIABLE;

const RENEW: &str = "renew it, or check both clocks";
const SAME_AUTHORITY: &str = "both ends need certificates from an authority in the other's ca.crt";
const BOTH_USES: &str = "a certificate needs the extended key usages serverAuth and clientAuth";

/// Returns `None` if the failure is not about who the ends are, as when bytes were damaged on their way.
pub fn explain(cause: &Error) -> Option<String> {
    Some(match cause {
        Error::InvalidCertificate(fault) => match fault {
            Fault::Expired | Fault::ExpiredContext { .. } => format!("its certificate has expired; {RENEW}"),
            Fault::NotValidYet | Fault::NotValidYetContext { .. } => {
                "its certificate is not valid yet; check both clocks".into()
            }
            Fault::UnknownIssuer | Fault::BadSignature => {
                format!("its certificate is from an authority that is unknown here; {SAME_AUTHORITY}")
            }
            Fault::InvalidPurpose | Fault::InvalidPurposeContext { .. } => {
                format!("its certificate is for another use; {BOTH_USES}")
            }
            other => format!("its certificate is not valid: {other}"),
        },
        Error::NoCertificatesPresented => "it has shown no certificate".into(),
        Error::AlertReceived(alert) => match alert {
            Alert::CertificateExpired => {
                format!("it says that this process's certificate has expired or is not valid yet; {RENEW}")
            }
            Alert::UnknownCA | Alert::DecryptError => {
                format!("it does not know the authority of this process's certificate; {SAME_AUTHORITY}")
            }
            Alert::UnsupportedCertificate => format!("it refuses this process's certificate; {BOTH_USES}"),
            Alert::BadCertificate | Alert::CertificateUnknown | Alert::CertificateRequired => {
                format!("it refuses this process's certificate, or the lack of one ({alert:?}); see its log")
            }
            Alert::HandshakeFailure => {
                format!("it does not use TLS; set {VARIABLE} for all processes or none")
            }
            _ => return None,
        },
        _ => return None,
    })
}
