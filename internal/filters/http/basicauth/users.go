package basicauth

import (
	"crypto/sha1"
	"crypto/subtle"
	"encoding/base64"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/textfile"
)

// users holds the hash of each one's password. SHA-1 is the only kind that Envoy reads.
type users map[string][sha1.Size]byte

// compileUsers reads htpasswd's format. Its errors name lines, and never quote them.
func compileUsers(s compile.Scope, source *corev3.DataSource) users {
	known := make(users)
	if source == nil {
		return known
	}
	data, _ := compile.DataSource(s, source)
	for i, line := range strings.Split(string(textfile.Text(data)), "\n") {
		if line = textfile.Trim(line); line == "" || line[0] == '#' {
			continue
		}
		name, stored, _ := strings.Cut(line, ":")
		encoded, isSHA := strings.CutPrefix(stored, "{SHA}")
		hash, err := base64.StdEncoding.DecodeString(encoded)
		switch _, repeated := known[name]; {
		case name == "" || !httpguts.ValidHeaderFieldValue(name) || !isSHA || err != nil || len(hash) != sha1.Size:
			s.Failf("write it with `htpasswd -ns NAME`", "line %d is not NAME:{SHA}HASH", i+1)
		case repeated:
			s.Failf("keep one line for each user", "the user of line %d is on an earlier line too", i+1)
		default:
			known[name] = [sha1.Size]byte(hash)
		}
	}
	return known
}

func (u users) know(name, password string) bool {
	want, found := u[name]
	got := sha1.Sum([]byte(password))
	return subtle.ConstantTimeCompare(want[:], got[:]) == 1 && found
}
