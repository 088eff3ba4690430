package secret

import (
	"cmp"
	"crypto/x509"
	"maps"
	"slices"
	"time"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// Certificates describes the leaf of each certificate in use, and the CAs of each trusted_ca.
func (st *Store) Certificates() *adminv3.Certificates {
	st.mu.Lock()
	defer st.mu.Unlock()
	all := new(adminv3.Certificates)
	for _, id := range slices.SortedFunc(maps.Keys(st.entries), compareIdentities) {
		described := new(adminv3.Certificate)
		switch e := st.entries[id].entry.(type) {
		case *entry[Certificate]:
			if value, ok := e.handle.Load(); ok {
				described.CertChain = describeCertificates(e.status().secret.GetTlsCertificate().GetCertificateChain(), value.TLS().Leaf)
			}
		case *entry[Trust]:
			if value, ok := e.handle.Load(); ok {
				described.CaCert = describeCertificates(e.status().secret.GetValidationContext().GetTrustedCa(), value.RootCerts...)
			}
		}
		if described.CertChain != nil || described.CaCert != nil {
			all.Certificates = append(all.Certificates, described)
		}
	}
	return all
}

func describeCertificates(source *corev3.DataSource, certificates ...*x509.Certificate) (list []*adminv3.CertificateDetails) {
	for _, c := range certificates {
		list = append(list, &adminv3.CertificateDetails{
			Path:                cmp.Or(source.GetFilename(), "<inline>"),
			SerialNumber:        c.SerialNumber.Text(16),
			SubjectAltNames:     describeAltNames(c),
			DaysUntilExpiration: uint64(max(c.NotAfter.Unix()-time.Now().Unix(), 0) / (24 * 60 * 60)),
			ValidFrom:           timestamppb.New(c.NotBefore),
			ExpirationTime:      timestamppb.New(c.NotAfter),
		})
	}
	return list
}

func describeAltNames(c *x509.Certificate) (names []*adminv3.SubjectAlternateName) {
	for _, name := range c.DNSNames {
		names = append(names, &adminv3.SubjectAlternateName{Name: &adminv3.SubjectAlternateName_Dns{Dns: name}})
	}
	for _, uri := range c.URIs {
		names = append(names, &adminv3.SubjectAlternateName{Name: &adminv3.SubjectAlternateName_Uri{Uri: uri.String()}})
	}
	for _, ip := range c.IPAddresses {
		names = append(names, &adminv3.SubjectAlternateName{Name: &adminv3.SubjectAlternateName_IpAddress{IpAddress: ip.String()}})
	}
	return names
}
