package secret

import (
	"crypto/x509"
	"encoding/asn1"
	"math/big"
	"strconv"
)

// otherNames returns the certificate's otherName entries of one type, which crypto/x509 does not parse.
func otherNames(cert *x509.Certificate, oid x509.OID) (names []string) {
	subjectAltName := asn1.ObjectIdentifier{2, 5, 29, 17}
	for _, extension := range cert.Extensions {
		if !extension.Id.Equal(subjectAltName) {
			continue
		}
		var entries []asn1.RawValue
		if _, err := asn1.Unmarshal(extension.Value, &entries); err != nil {
			return nil
		}
		for _, entry := range entries {
			var other struct {
				Type    asn1.ObjectIdentifier
				Wrapper asn1.RawValue `asn1:"tag:0"`
			}
			if _, err := asn1.UnmarshalWithParams(entry.FullBytes, &other, "tag:0"); err != nil || !oid.EqualASN1OID(other.Type) {
				continue
			}
			if text, ok := asn1Text(other.Wrapper.Bytes); ok {
				names = append(names, text)
			}
		}
	}
	return names
}

// asn1Text renders a value as Envoy does. One of any other type matches nothing.
func asn1Text(der []byte) (string, bool) {
	var (
		text   string
		octets []byte
		number *big.Int
		truth  bool
		oid    asn1.ObjectIdentifier
	)
	switch {
	case parses(der, &text):
		return text, true
	case parses(der, &octets):
		return string(octets), true
	case parses(der, &number):
		return number.String(), true
	case parses(der, &truth):
		return strconv.FormatBool(truth), true
	case parses(der, &oid):
		return oid.String(), true
	}
	return "", false
}

func parses[T any](der []byte, into *T) bool {
	rest, err := asn1.Unmarshal(der, into)
	return err == nil && len(rest) == 0
}
