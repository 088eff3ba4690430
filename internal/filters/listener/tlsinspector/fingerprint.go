package tlsinspector

import (
	"crypto/md5"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"slices"
	"strings"
)

const serverNameExtension, alpnExtension = 0, 16

// withoutGREASE leaves out the values that clients add at random (RFC 8701).
func withoutGREASE[Code ~uint16](codes []Code) (kept []uint16) {
	for _, code := range codes {
		if code&0x0f0f != 0x0a0a || code>>8 != code&0xff {
			kept = append(kept, uint16(code))
		}
	}
	return kept
}

func join[Code uint8 | uint16](codes []Code, verb, separator string) string {
	texts := make([]string, len(codes))
	for i, code := range codes {
		texts[i] = fmt.Sprintf(verb, code)
	}
	return strings.Join(texts, separator)
}

// ja3 takes the version in the hello's own field, which stays at TLS 1.2 for later ones.
func ja3(hello *tls.ClientHelloInfo, legacyVersion uint16) string {
	text := fmt.Appendf(nil, "%d,%s,%s,%s,%s", legacyVersion, join(withoutGREASE(hello.CipherSuites), "%d", "-"),
		join(withoutGREASE(hello.Extensions), "%d", "-"), join(withoutGREASE(hello.SupportedCurves), "%d", "-"), join(hello.SupportedPoints, "%d", "-"))
	return fmt.Sprintf("%x", md5.Sum(text))
}

func ja4(hello *tls.ClientHelloInfo) string {
	version := "00"
	if newest := slices.Max(append(withoutGREASE(hello.SupportedVersions), 0)); newest >= tls.VersionTLS10 && newest <= tls.VersionTLS13 {
		version = fmt.Sprint(10 + newest - tls.VersionTLS10)
	}
	ciphers, extensions := withoutGREASE(hello.CipherSuites), withoutGREASE(hello.Extensions)
	slices.Sort(ciphers)
	slices.Sort(extensions)
	named := 'i'
	if slices.Contains(extensions, serverNameExtension) {
		named = 'd'
	}
	head := fmt.Sprintf("t%s%c%02d%02d%s", version, named, min(len(ciphers), 99), min(len(extensions), 99), protocolMark(hello.SupportedProtos))

	rest := join(slices.DeleteFunc(extensions, func(code uint16) bool { return code == serverNameExtension || code == alpnExtension }), "%04x", ",")
	if schemes := withoutGREASE(hello.SignatureSchemes); len(schemes) > 0 {
		rest += "_" + join(schemes, "%04x", ",")
	}
	return head + "_" + shortHash(join(ciphers, "%04x", ",")) + "_" + shortHash(rest)
}

// protocolMark is the ends of the first protocol, or of its hexadecimal form if they are not plain.
func protocolMark(offered []string) string {
	if len(offered) == 0 || offered[0] == "" {
		return "00"
	}
	first, last := offered[0][0], offered[0][len(offered[0])-1]
	if isAlphanumeric(first) && isAlphanumeric(last) {
		return string([]byte{first, last})
	}
	return fmt.Sprintf("%x%x", first>>4, last&0xf)
}

func isAlphanumeric(c byte) bool { return c >= '0' && c <= '9' || c|0x20 >= 'a' && c|0x20 <= 'z' }

func shortHash(text string) string {
	var sum [sha256.Size]byte
	if text != "" {
		sum = sha256.Sum256([]byte(text))
	}
	return fmt.Sprintf("%x", sum[:6])
}

// legacyVersion reads the two bytes after the handshake's header, across however many records.
func legacyVersion(records []byte) uint16 {
	const recordHeader, handshakeHeader = 5, 4
	var start []byte
	for len(start) < handshakeHeader+2 && len(records) >= recordHeader {
		end := min(len(records), recordHeader+int(records[3])<<8+int(records[4]))
		start, records = append(start, records[recordHeader:min(end, recordHeader+handshakeHeader+2)]...), records[end:]
	}
	if len(start) < handshakeHeader+2 {
		return 0
	}
	return uint16(start[handshakeHeader])<<8 | uint16(start[handshakeHeader+1])
}
