package tlsinspector

import (
	"crypto/tls"
	"testing"
)

// The hellos and their fingerprints are the worked examples of the two specifications, with GREASE added.
func TestFingerprints(t *testing.T) {
	old := &tls.ClientHelloInfo{
		CipherSuites: []uint16{0x1a1a, 47, 53, 5, 10, 49161, 49162, 49171, 49172, 50, 56, 19, 4},
		Extensions:   []uint16{0, 10, 11, 0xfafa}, SupportedCurves: []tls.CurveID{0x2a2a, 23, 24, 25}, SupportedPoints: []uint8{0},
	}
	// The version straddles two records.
	version := legacyVersion([]byte("\x16\x03\x00\x00\x05\x01\x00\x00\x50\x03\x16\x03\x00\x00\x02\x01\xff"))
	if got := ja3(old, version); got != "ada70206e40642a3e4461f35503241d5" {
		t.Errorf("ja3 = %s", got)
	}

	modern := &tls.ClientHelloInfo{
		SupportedVersions: []uint16{0x7a7a, tls.VersionTLS13, tls.VersionTLS12}, SupportedProtos: []string{"h2", "http/1.1"},
		CipherSuites:     []uint16{0x0a0a, 0x1301, 0x1302, 0x1303, 0xc02b, 0xc02f, 0xc02c, 0xc030, 0xcca9, 0xcca8, 0xc013, 0xc014, 0x9c, 0x9d, 0x2f, 0x35},
		Extensions:       []uint16{0x3a3a, 0x1b, 0, 0x33, 0x10, 0x4469, 0x17, 0x2d, 0xd, 5, 0x23, 0x12, 0x2b, 0xff01, 0xb, 0xa, 0x15},
		SignatureSchemes: []tls.SignatureScheme{0x403, 0x804, 0x401, 0x503, 0x805, 0x501, 0x806, 0x601},
	}
	if got := ja4(modern); got != "t13d1516h2_8daaf6152771_e5627efa2ab1" {
		t.Errorf("ja4 = %s", got)
	}
	if got := ja4(&tls.ClientHelloInfo{SupportedProtos: []string{"\xab\n\xcd"}}); got != "t00i0000ad_000000000000_000000000000" {
		t.Errorf("ja4 of a bare hello = %s", got)
	}
}
