package shortfile

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/support/spelling"
	"github.com/sendling/sendling/internal/userpath"
)

const sourcesPath compile.Path = "bootstrap_extensions[0].typed_config.secrets"

// secrets are the file's own, and those that the compiler adds for the files that it names.
type secrets struct {
	sources *secretsv1.Sources
	// served holds those that come from an SDS server.
	served map[string]*tlsv3.SdsSecretConfig
}

func (c *compiler) defineSecrets(s compile.Scope) {
	c.secrets = secrets{
		sources: &secretsv1.Sources{Directory: c.directory, Secrets: make(map[string]*secretsv1.Source)},
		served:  make(map[string]*tlsv3.SdsSecretConfig),
	}
	c.noteVerbatim(sourcesPath, s)
	for _, name := range c.secretNames() {
		if cfg := c.file.GetSecrets()[name]; cfg.GetSds() == nil {
			c.secrets.sources.Secrets[name] = cfg
		} else {
			c.secrets.served[name] = c.compileSDS(s.Key(name), name, cfg)
		}
	}
}

func (c *compiler) secretNames() []string { return slices.Sorted(maps.Keys(c.file.GetSecrets())) }

// secret returns the secret that the field at s names. The name is not quoted, since the
// likeliest mistake is to write the value there.
func (c *compiler) secret(s compile.Scope, name string) *tlsv3.SdsSecretConfig {
	if served := c.secrets.served[name]; served != nil {
		return served
	}
	if _, defined := c.file.GetSecrets()[name]; defined {
		return &tlsv3.SdsSecretConfig{Name: name}
	}
	fix := "give the name of an entry under secrets, never the value, as with secrets: {api: {env: API_TOKEN}}"
	if near, ok := spelling.Nearest(name, c.secretNames()); ok {
		fix = fmt.Sprintf("did you mean %q?", near)
	} else if len(c.file.GetSecrets()) > 0 {
		fix = "give the name of an entry under secrets, never the value: " + spelling.Alternatives(c.secretNames())
	}
	if name == "" {
		s.Fail("no secret is named", fix)
	} else {
		s.Fail("no secret has this name", fix)
	}
	return &tlsv3.SdsSecretConfig{Name: "unknown"}
}

// optionalSecret is secret for a field that may be left out.
func (c *compiler) optionalSecret(s compile.Scope, name string) *tlsv3.SdsSecretConfig {
	if name == "" {
		return nil
	}
	return c.secret(s, name)
}

// checkOwnSecret is for an optional field that takes a name alone, and so no secret of a server's.
func (c *compiler) checkOwnSecret(s compile.Scope, name string) {
	if c.optionalSecret(s, name).GetSdsConfig() != nil {
		s.Fail("an sds secret cannot be used here", "name one from another source")
	}
}

// addSource names a source for the field at s. Equal names must stand for equal sources.
func (c *compiler) addSource(s compile.Scope, name string, cfg *secretsv1.Source) *tlsv3.SdsSecretConfig {
	name = strings.Join(strings.Fields(name), "%20")
	if _, taken := c.file.GetSecrets()[name]; taken {
		s.Failf("rename that secret", "this needs the name %q, which a secret has", name)
	}
	c.secrets.sources.Secrets[name] = cfg
	c.note(sourcesPath.Key(name), s)
	return &tlsv3.SdsSecretConfig{Name: name}
}

func fileSource(path string) *secretsv1.Source {
	return &secretsv1.Source{Kind: &secretsv1.Source_File{File: path}}
}

func bundleSource(pem *secretsv1.Source) *secretsv1.Source {
	return &secretsv1.Source{Kind: &secretsv1.Source_CaBundle{CaBundle: pem}}
}

// read returns a file that must be there now. One that comes later takes a named secret.
func (c *compiler) read(s compile.Scope, path string) (data []byte, ok bool) {
	// The error would quote it. The last is PEM in base64, as Kubernetes shows it.
	if strings.ContainsAny(path, "\r\n") || strings.Contains(path, "-----BEGIN") || strings.HasPrefix(path, "LS0tLS1") {
		s.Fail("it holds a file's content, not its name", "put that in a file, and give the file's path")
		return nil, false
	}
	data, err := compile.ReadFile(c.resolve(path))
	if err != nil {
		s.Fail(err.Error(), "name a readable file; a relative path starts at the folder of this one")
	}
	return data, err == nil
}

func (c *compiler) resolve(path string) string {
	return userpath.Resolve(c.directory, path)
}

// bundle returns the CAs that the fields ca and ca_secret below s give, or nil.
func (c *compiler) bundle(s compile.Scope, path, secretName string) *tlsv3.SdsSecretConfig {
	if path == "" {
		return c.optionalSecret(s.Field("ca_secret"), secretName)
	}
	if secretName != "" {
		s.Field("ca_secret").Fail("ca is set too", "keep one of them")
	}
	return c.bundleFile(s.Field("ca"), path)
}

func (c *compiler) bundleFile(s compile.Scope, path string) *tlsv3.SdsSecretConfig {
	if data, ok := c.read(s, path); ok {
		if _, err := source.ParseBundle(data); err != nil {
			fail(s, err)
		}
	}
	return c.addSource(s, "ca:"+path, bundleSource(fileSource(path)))
}

// certificate returns the certificate at s, or nil if cfg is.
func (c *compiler) certificate(s compile.Scope, cfg *egressv1.Certificate) *tlsv3.SdsSecretConfig {
	switch {
	case cfg == nil:
		return nil
	case cfg.GetSecret() != "" && cfg.GetCert()+cfg.GetKey() != "":
		s.Fail("both a secret and files are given", "keep one of the two")
	case cfg.GetSecret() != "":
		return c.secret(s.Field("secret"), cfg.GetSecret())
	case cfg.GetCert() == "":
		s.Fail("no certificate is given", "write {cert: tls.crt, key: tls.key}, or {secret: NAME}")
		return nil
	}
	chainPath, keyPath := cfg.GetCert(), cmp.Or(cfg.GetKey(), cfg.GetCert())
	chain, ok := c.read(s.Field("cert"), chainPath)
	key := chain
	if ok && keyPath != chainPath {
		key, ok = c.read(s.Field("key"), keyPath)
	}
	if _, err := source.ParseCertificate(chain, key); ok && err != nil {
		fail(s, err)
	}
	pair := &secretsv1.KeyPair{Cert: fileSource(chainPath), Key: fileSource(keyPath)}
	return c.addSource(s, "cert:"+chainPath+"+"+keyPath, &secretsv1.Source{Kind: &secretsv1.Source_Certificate{Certificate: pair}})
}

// fail reports an error that reads "cause; fix".
func fail(s compile.Scope, err error) {
	cause, fix, _ := strings.Cut(err.Error(), "; ")
	s.Fail(cause, cmp.Or(fix, "correct it"))
}
