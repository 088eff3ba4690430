package secret

import (
	"bytes"
	"encoding/pem"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/textfile"
)

const (
	byteOrderMark = "\ufeff"
	pemBegin      = "-----BEGIN "
	pemEnd        = "-----END "

	pemCertificate = "CERTIFICATE"
	pemCRL         = "X509 CRL"
)

// decodePEM returns every block of data. If there is none, or one is damaged, it reports that at s and returns nil.
func decodePEM(s compile.Scope, data []byte) []*pem.Block {
	// Joining files leaves their marks in the middle, and may mix their line endings.
	text := []byte(strings.NewReplacer(byteOrderMark, "", "\r\n", "\n", "\r", "\n").Replace(string(textfile.Decode(data))))
	var blocks []*pem.Block
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	const derSequence = 0x30
	switch {
	case len(blocks) < max(bytes.Count(text, []byte(pemBegin)), bytes.Count(text, []byte(pemEnd))):
		// pem.Decode skips such a block, which would lose an intermediate or a root without a word.
		s.Fail("a PEM block is damaged or cut short", "check that each BEGIN and END line is whole, unindented and on a line of its own")
	case slices.ContainsFunc(blocks, wrapsCertificates):
		s.Fail("it holds certificates in a PKCS7, TRUSTED CERTIFICATE or X509 CERTIFICATE block, which is not read",
			"convert that to CERTIFICATE blocks, with openssl pkcs7 -print_certs or openssl x509")
	case len(blocks) > 0:
		return blocks
	case len(bytes.TrimSpace(text)) == 0:
		s.Fail("it is empty", "give PEM data")
	case data[0] == derSequence:
		s.Fail("it looks like DER or PKCS#12, not PEM", "convert it, as with openssl x509 -inform der, or openssl pkey -inform der for a key")
	default:
		s.Fail("it holds no PEM data", "give the text with its BEGIN and END lines, and decode it first if it is base64")
	}
	return nil
}

// wrapsCertificates reports whether skipping block, as other unknown ones are, would lose certificates.
func wrapsCertificates(block *pem.Block) bool {
	return block.Type == "PKCS7" || block.Type == "CMS" || strings.HasSuffix(block.Type, " "+pemCertificate)
}
