package local

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/mint"
	"github.com/sendling/sendling/internal/pemtext"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/textfile"
)

func planGeneratedCA(c source.Context, cfg *secretsv1.GeneratedCa) source.Plan {
	for i, name := range cfg.GetDnsNames() {
		if name == "" || strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' }) {
			c.Field("dns_names").Index(i).Fail("this is not a DNS name in ASCII", "write it like example.com")
		}
	}
	addresses := make([]netip.Addr, len(cfg.GetIpAddresses()))
	for i, text := range cfg.GetIpAddresses() {
		var err error
		if addresses[i], err = netip.ParseAddr(text); err != nil {
			c.Field("ip_addresses").Index(i).Fail("this is not an IP address", "write it like 192.0.2.1")
		}
	}
	path := c.File(cfg.GetWriteCertificateTo())
	if info, err := os.Stat(filepath.Dir(path)); path != "" && (err != nil || !info.IsDir()) {
		c.Field("write_certificate_to").Failf("make it, or name another", "there is no folder %s", filepath.Dir(path))
	}
	return source.Plan{Gives: source.Certificate, HasRoots: true, Follow: func(ctx context.Context, sink source.Sink) {
		for {
			ca, err := generateCA(cfg.GetDnsNames(), addresses, path)
			if sink.Report(ca, err); err == nil || backoff.Sleep(ctx, time.Second) != nil {
				return
			}
		}
	}}
}

func generateCA(names []string, addresses []netip.Addr, path string) (*source.Value, error) {
	ca, err := mint.NewCA(names, addresses)
	if err != nil {
		return nil, err
	}
	if path != "" {
		if err := replaceCertificate(path, ca.Leaf); err != nil {
			return nil, fmt.Errorf("cannot write the CA's certificate: %w", err)
		}
	}
	return source.NewCertificate(ca, []*x509.Certificate{ca.Leaf})
}

// replaceCertificate overwrites nothing but a certificate of ours, and never leaves half of one.
func replaceCertificate(path string, ca *x509.Certificate) error {
	if old, err := os.ReadFile(path); err == nil && len(old) > 0 && !isGenerated(old) {
		return fmt.Errorf("%s holds something else; remove it, or name another file", path)
	}
	return textfile.Publish(path, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca.Raw}))
}

func isGenerated(text []byte) bool {
	block, rest := pem.Decode(pemtext.Tidy(text))
	if block == nil || len(bytes.TrimSpace(rest)) > 0 {
		return false
	}
	cert, err := x509.ParseCertificate(block.Bytes)
	return err == nil && mint.Made(cert)
}
