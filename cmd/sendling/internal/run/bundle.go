package run

import (
	"bytes"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/pemtext"
	"github.com/sendling/sendling/internal/userpath"
)

// bundle is certificates in PEM, each once.
type bundle struct {
	text bytes.Buffer
	seen map[string]bool
}

// add takes certificates alone, since a CA's file may hold its key. It reports whether there were any.
func (b *bundle) add(text []byte) (found bool) {
	for text = pemtext.Tidy(text); ; {
		var block *pem.Block
		if block, text = pem.Decode(text); block == nil {
			return found
		}
		if block.Type != "CERTIFICATE" {
			continue
		}
		if found = true; !b.seen[string(block.Bytes)] {
			b.seen[string(block.Bytes)] = true
			b.text.Write(pem.EncodeToMemory(&pem.Block{Type: block.Type, Bytes: block.Bytes}))
		}
	}
}

func (b *bundle) addFile(path string) bool {
	text, _ := compile.ReadFile(path)
	return b.add(text)
}

// writeBundle returns a file of our CA and all the roots that the command would otherwise have
// trusted, since most clients take a bundle in place of those.
func (s *session) writeBundle(cfg *configuration) (string, error) {
	b := &bundle{seen: make(map[string]bool)}
	ca, err := s.interceptionCA(cfg)
	if err != nil {
		return "", err
	}
	if !b.add(ca) {
		return "", errors.New("the command cannot be given the certificate of intercept.ca; give that by a file or a variable, or remove it to use a CA made in memory")
	}
	hasRoots := slices.ContainsFunc([]string{
		"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
		"/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem", "/usr/local/etc/ssl/cert.pem",
	}, b.addFile)
	read := make(map[string]bool)
	for _, variable := range s.environ {
		name, path, _ := strings.Cut(variable, "=")
		if path == "" || read[path] || !slices.ContainsFunc(bundleVariables(), func(known string) bool { return strings.EqualFold(known, name) }) {
			continue
		}
		if read[path] = true; b.addFile(path) {
			hasRoots = true
		} else {
			s.console.say("warning: $%s names no readable file of certificates, and is replaced", name)
		}
	}
	if !hasRoots {
		s.console.say("warning: the system's roots were not found, so the command may trust intercepted hosts alone; name a file of roots in SSL_CERT_FILE")
	}
	path := filepath.Join(s.folder, "roots.pem")
	return path, os.WriteFile(path, b.text.Bytes(), 0o400)
}

// interceptionCA returns text that holds the CA's certificate, or nil.
func (s *session) interceptionCA(cfg *configuration) (text []byte, err error) {
	intercept := cfg.file.GetIntercept()
	path := intercept.GetWriteCa() + intercept.GetCa().GetCert()
	for source := cfg.file.GetSecrets()[intercept.GetCa().GetSecret()]; path == ""; {
		switch kind := source.GetKind().(type) {
		case *secretsv1.Source_From:
			source = cfg.file.GetSecrets()[kind.From]
		case *secretsv1.Source_Certificate:
			source = kind.Certificate.GetCert()
		case *secretsv1.Source_File:
			path = kind.File
		case *secretsv1.Source_Env:
			value, _ := s.environ.lookup(kind.Env)
			return []byte(value), nil
		default:
			return nil, nil
		}
	}
	if text, err = compile.ReadFile(userpath.Resolve(cfg.directory, path)); err != nil {
		return nil, fmt.Errorf("cannot read the certificate of the CA for interception: %w", err)
	}
	return text, nil
}
