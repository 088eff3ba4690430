package tlstext

import (
	"crypto/tls"
	"strings"
)

// VersionName returns Envoy's name for a version of TLS.
func VersionName(version uint16) string {
	if version == tls.VersionTLS10 {
		return "TLSv1"
	}
	return strings.Replace(tls.VersionName(version), " ", "v", 1)
}

// CipherName returns OpenSSL's name for a cipher suite, which is the one that Envoy uses.
func CipherName(suite uint16) string {
	exchange, cipher, ok := strings.Cut(tls.CipherSuiteName(suite), "_WITH_")
	if !ok {
		return exchange // TLS 1.3 suites have one name everywhere.
	}
	for _, edit := range [...][2]string{
		{"3DES_EDE_CBC", "DES_CBC3"}, {"_CBC_", "_"}, {"AES_", "AES"}, {"RC4_128", "RC4"}, {"POLY1305_SHA256", "POLY1305"},
	} {
		cipher = strings.Replace(cipher, edit[0], edit[1], 1)
	}
	if exchange != "TLS_RSA" {
		cipher = strings.TrimPrefix(exchange, "TLS_") + "_" + cipher
	}
	return strings.ReplaceAll(cipher, "_", "-")
}
