package secret

import (
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/pemtext"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/xds"
)

// Tables lists the fields that this package handles, and those of the sources that it subscribes to.
func Tables() []support.Table {
	return append(xds.Tables(),
		support.Honour(&tlsv3.SdsSecretConfig{}, "name", "sds_config"),
		support.Honour(&tlsv3.Secret{}, "name", "generic_secret", "tls_certificate", "validation_context", "session_ticket_keys"),
		support.Honour(&tlsv3.TlsSessionTicketKeys{}, "keys"),
		support.Honour(&tlsv3.GenericSecret{}, "secret", "secrets"),
		support.Honour(&tlsv3.TlsCertificate{}, "certificate_chain", "private_key", "watched_directory", "ocsp_staple").
			Refused(pemtext.DecryptKey+", and remove this", "password").
			Refused("convert it with openssl pkcs12 -nodes, and set certificate_chain and private_key", "pkcs12").
			Refused("set private_key", "private_key_provider"),
		support.Honour(&tlsv3.CertificateValidationContext{},
			"trusted_ca", "system_root_certs", "watched_directory", "verify_certificate_spki", "verify_certificate_hash",
			"match_typed_subject_alt_names", "match_subject_alt_names", "crl", "only_verify_leaf_cert_crl",
			"allow_expired_certificate", "trust_chain_verification", "max_verify_depth", "custom_validator_config", "suppress_client_ca_list").
			Refused("set trusted_ca, or get the validation context over SDS", "ca_certificate_provider_instance"),
		support.Honour(&tlsv3.CertificateValidationContext_SystemRootCerts{}),
		support.Honour(&tlsv3.SubjectAltNameMatcher{}, "matcher", "oid").Only("san_type", "DNS", "URI", "EMAIL", "IP_ADDRESS", "OTHER_NAME"),
		support.Honour(&tlsv3.SPIFFECertValidatorConfig{}, "trust_domains", "trust_bundles"),
		support.Honour(&tlsv3.SPIFFECertValidatorConfig_TrustDomain{}, "name", "trust_bundle"),
	)
}
