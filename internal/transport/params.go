package transport

import (
	"crypto/tls"
	"fmt"
	"slices"
	"strings"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/tlstext"
)

// params is what a context may negotiate.
type params struct {
	minVersion, maxVersion uint16
	cipherSuites           []uint16
	// curves is nil for the defaults of crypto/tls.
	curves []tls.CurveID
	alpn   []string
}

func (p *params) config() *tls.Config {
	return &tls.Config{
		MinVersion:       p.minVersion,
		MaxVersion:       p.maxVersion,
		CipherSuites:     p.cipherSuites,
		CurvePreferences: p.curves,
	}
}

func compileParams(s compile.Scope, common *tlsv3.CommonTlsContext) params {
	cfg, at := common.GetTlsParams(), s.Field("tls_params")
	p := params{
		minVersion:   version(cfg.GetTlsMinimumProtocolVersion(), tls.VersionTLS12),
		maxVersion:   version(cfg.GetTlsMaximumProtocolVersion(), tls.VersionTLS13),
		cipherSuites: compileNames(at.Field("cipher_suites"), cfg.GetCipherSuites(), cipherSuite, "ECDHE-RSA-AES128-GCM-SHA256"),
		curves:       compileNames(at.Field("ecdh_curves"), cfg.GetEcdhCurves(), curve, "X25519 or P-256"),
		alpn:         compileALPN(s.Field("alpn_protocols"), common.GetAlpnProtocols()),
	}
	if p.minVersion > p.maxVersion {
		at.Failf("lower tls_minimum_protocol_version or raise tls_maximum_protocol_version",
			"the minimum version, %s, is above the maximum, %s", tls.VersionName(p.minVersion), tls.VersionName(p.maxVersion))
	}
	if p.cipherSuites == nil {
		// Envoy's defaults, which unlike those of crypto/tls have no CBC suites.
		p.cipherSuites = []uint16{
			tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
			tls.TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256, tls.TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
			tls.TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384, tls.TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
		}
	}
	return p
}

func version(protocol tlsv3.TlsParameters_TlsProtocol, fallback uint16) uint16 {
	switch protocol {
	case tlsv3.TlsParameters_TLSv1_0:
		return tls.VersionTLS10
	case tlsv3.TlsParameters_TLSv1_1:
		return tls.VersionTLS11
	case tlsv3.TlsParameters_TLSv1_2:
		return tls.VersionTLS12
	case tlsv3.TlsParameters_TLSv1_3:
		return tls.VersionTLS13
	}
	return fallback
}

// compileNames reads a list whose entries may be "a:b" lists or "[a|b]" groups. Order and
// grouping are lost, since crypto/tls has its own preferences.
func compileNames[ID comparable](s compile.Scope, entries []string, find func(string) (ID, bool), example string) []ID {
	var ids []ID
	var skipped []string
	for i, entry := range entries {
		for name := range strings.FieldsFuncSeq(entry, func(r rune) bool { return strings.ContainsRune(":[|], ", r) }) {
			id, ok := find(name)
			switch {
			case strings.ContainsAny(name[:1], "!-+@"):
				// Skipping an exclusion would allow what it forbids.
				s.Index(i).Failf("list the allowed names instead", "the rule %q is not supported", name)
			case !ok:
				skipped = append(skipped, name)
			case !slices.Contains(ids, id):
				ids = append(ids, id)
			}
		}
	}
	if len(entries) > 0 && len(ids) == 0 {
		s.Fail("none of these names is supported", "add one such as "+example+", or remove the list")
	} else if len(skipped) > 0 {
		s.Warn(fmt.Sprintf("these are not supported, and are skipped: %s", strings.Join(skipped, ", ")))
	}
	return ids
}

// cipherSuite takes OpenSSL's name or the standard one. TLS 1.3 suites cannot be chosen.
func cipherSuite(name string) (uint16, bool) {
	for _, suite := range slices.Concat(tls.CipherSuites(), tls.InsecureCipherSuites()) {
		if (name == suite.Name || name == tlstext.CipherName(suite.ID)) &&
			slices.Contains(suite.SupportedVersions, tls.VersionTLS12) && !strings.Contains(name, "RC4") {
			return suite.ID, true
		}
	}
	return 0, false
}

func curve(name string) (tls.CurveID, bool) {
	switch name {
	case "X25519", "x25519":
		return tls.X25519, true
	case "P-256", "prime256v1", "secp256r1":
		return tls.CurveP256, true
	case "P-384", "secp384r1":
		return tls.CurveP384, true
	case "P-521", "secp521r1":
		return tls.CurveP521, true
	case "X25519MLKEM768":
		return tls.X25519MLKEM768, true
	}
	return 0, false
}

// compileALPN takes entries such as "h2,http/1.1" too.
func compileALPN(s compile.Scope, entries []string) []string {
	var protocols []string
	for i, entry := range entries {
		for protocol := range strings.FieldsFuncSeq(entry, func(r rune) bool { return r == ',' }) {
			if len(protocol) > 255 {
				s.Index(i).Fail("the protocol's name is longer than 255 bytes", "write a name such as h2 or http/1.1")
			}
			protocols = append(protocols, protocol)
		}
	}
	return protocols
}
