// Package pemtext reads certificates, revocation lists and private keys from PEM, as people
// save it. Every error is a [*Fault], and none quotes the input.
package pemtext

import (
	"bytes"
	"encoding/asn1"
	"encoding/pem"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/textfile"
)

const (
	dashes     = "-----"
	begin, end = dashes + "BEGIN ", dashes + "END "

	certificateType = "CERTIFICATE"
	crlType         = "X509 CRL"
)

// Part says which half of a key pair a fault is in.
type Part uint8

// A fault is in the Whole unless [KeyPair] can tell better.
const (
	Whole Part = iota
	Chain
	Key
)

// Fault is why some text cannot be used.
type Fault struct {
	Part       Part
	Cause, Fix string
}

func (f *Fault) Error() string { return f.Cause + "; " + f.Fix }

// Tidy returns text in the one form that package pem reads.
func Tidy(data []byte) []byte {
	// Joining files leaves an END and a BEGIN on one line, if the first had no final line break.
	text := strings.ReplaceAll(string(textfile.Text(data)), "\ufeff", "")
	text = strings.ReplaceAll(text, dashes+begin, dashes+"\n"+begin)
	tidy := make([]byte, 0, len(text)+1)
	for line := range strings.Lines(text) {
		tidy = append(append(tidy, strings.ReplaceAll(textfile.Trim(line), "\u00a0", " ")...), '\n')
	}
	return tidy
}

// Decode returns every block of data, of which there is at least one, or why one could be lost.
func Decode(data []byte) ([]*pem.Block, error) {
	blocks, fault := decode(data)
	if fault != nil {
		return nil, fault
	}
	return blocks, nil
}

func decode(data []byte) (blocks []*pem.Block, _ *Fault) {
	text := Tidy(data)
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	switch {
	case hasTypesetDashes(text):
		return nil, &Fault{Cause: "a BEGIN or END line has long dashes, as text from a word processor may", Fix: "write five hyphens on each side"}
	case len(blocks) < max(bytes.Count(text, []byte(begin)), bytes.Count(text, []byte(end))):
		// pem.Decode skips such a block, which would lose an intermediate or a root without a word.
		return nil, explainDamage(text)
	case slices.ContainsFunc(blocks, wrapsCertificates):
		return nil, &Fault{
			Cause: "it holds certificates in a PKCS7, TRUSTED CERTIFICATE or X509 CERTIFICATE block, which is not read",
			Fix:   "convert that to CERTIFICATE blocks, with openssl pkcs7 -print_certs or openssl x509",
		}
	case len(blocks) == 0:
		return nil, explainOtherFormat(data, bytes.TrimSpace(text))
	}
	return blocks, nil
}

// wrapsCertificates reports whether skipping block, as other unknown ones are, would lose certificates.
func wrapsCertificates(block *pem.Block) bool {
	return block.Type == "PKCS7" || block.Type == "CMS" || strings.HasSuffix(block.Type, " "+certificateType)
}

func hasTypesetDashes(text []byte) bool {
	for line := range bytes.Lines(text) {
		label := bytes.TrimLeft(line, "-–—")
		isMarker := len(label) < len(line) && (bytes.HasPrefix(label, []byte("BEGIN ")) || bytes.HasPrefix(label, []byte("END ")))
		if isMarker && bytes.ContainsAny(line, "–—") {
			return true
		}
	}
	return false
}

func explainDamage(text []byte) *Fault {
	for line := range bytes.Lines(text) {
		switch before, after, isBegin := bytes.Cut(line, []byte(begin)); {
		case !isBegin:
		case bytes.Contains(before, []byte(`"private_key"`)):
			return &Fault{Cause: "it is a JSON key file, not PEM", Fix: "give the key alone, as from jq -r .private_key"}
		case bytes.Contains(after, []byte(`\n`)):
			return &Fault{Cause: `its line breaks are written as \n`, Fix: "put each line of the PEM on a line of its own, as printf %b does"}
		case bytes.Contains(after, []byte(end)):
			return &Fault{
				Cause: "a PEM block has lost its line breaks",
				Fix:   `put BEGIN and END each on a line of its own: in YAML write the text after "|", and in a shell put quotes around it`,
			}
		}
	}
	return &Fault{Cause: "a PEM block is damaged or cut short", Fix: "check that the file is complete, and that each BEGIN and END line is whole and on a line of its own"}
}

// explainOtherFormat names what was given in the place of PEM.
func explainOtherFormat(data, text []byte) *Fault {
	startsWith := func(prefixes ...string) bool {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return bytes.HasPrefix(text, []byte(prefix)) })
	}
	const pkcs12Start, javaKeyStore = "\x02\x01\x03\x30", "\xfe\xed\xfe\xed"
	switch {
	case len(text) == 0:
		return &Fault{Cause: "it is empty", Fix: "give PEM data"}
	case isASN1(data) && bytes.Contains(data[:min(len(data), 10)], []byte(pkcs12Start)):
		return &Fault{Cause: "it looks like PKCS#12 (.p12, .pfx), not PEM", Fix: "convert it, as with openssl pkcs12 -nodes -in FILE"}
	case isASN1(data):
		return &Fault{Cause: "it looks like DER, not PEM", Fix: "convert it, as with openssl x509 -inform der, openssl pkey for a key, or openssl crl for a revocation list"}
	case bytes.HasPrefix(data, []byte(javaKeyStore)):
		return &Fault{Cause: "it is a Java key store, not PEM", Fix: "export it as PKCS#12 with keytool -importkeystore, and convert that with openssl pkcs12 -nodes"}
	case startsWith("ssh-", "ecdsa-sha2-", "PuTTY-User-Key-File", "---- BEGIN SSH2"):
		return &Fault{Cause: "it is an SSH key, not PEM", Fix: "give one in PEM, as from openssl genpkey"}
	case bytes.Contains(text, []byte("B\x00E\x00G\x00I\x00N")):
		return &Fault{Cause: "it is UTF-16 without a byte order mark", Fix: "save the file as UTF-8"}
	}
	return &Fault{Cause: "it holds no PEM data", Fix: "give the text with its BEGIN and END lines, and decode it first if it is base64"}
}

// isASN1 tells a sequence from text that starts with "0", which is the same byte.
func isASN1(data []byte) bool {
	const sequence, longLength = 0x30, 0x80
	if len(data) < 2 || data[0] != sequence {
		return false
	}
	rest, err := asn1.Unmarshal(data, new(asn1.RawValue))
	return data[1] >= longLength || err == nil && len(rest) == 0
}
