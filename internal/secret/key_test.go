package secret_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

// binaryKey has what reading it as text would change: a byte order mark, and white space at its end.
const binaryKey = "\xff\xfehunter2\x00\x01\r\nmore \n"

func byName(name string) *tlsv3.SdsSecretConfig { return &tlsv3.SdsSecretConfig{Name: name} }

func awaitKey(t *testing.T, h *secret.Handle[secret.Key], want string) {
	t.Helper()
	xdstest.Eventually(t, fmt.Sprintf("key %q", want), func() bool {
		key, ok := h.Load()
		return ok && string(key.Bytes()) == want || !ok && want == missing
	})
}

func TestBinarySecretIsAKeyAndNoToken(t *testing.T) {
	f := newFixture(t, nil)
	f.Define(f.s, tokenSecret("k", inline("\x00"+binaryKey)))
	f.Define(f.s, tokenSecret("marked", inline(binaryKey)))
	h, marked := f.Key(f.s, byName("k")), f.Key(f.s, byName("marked"))
	f.start()
	awaitKey(t, h, "\x00"+binaryKey)
	awaitKey(t, marked, binaryKey)
	if got := fmt.Sprintf("%v %+v", load(t, h), struct{ hidden secret.Key }{*load(t, h)}); strings.Contains(got, "hunter2") {
		t.Errorf("the key prints as %s", got)
	}
	for range 2 {
		user := compiletest.NewResource(t)
		wantToken(t, f.Token(user.Scope(), byName("k")), missing)
		compiletest.WantProblem(t, user, `secret "k": generic_secret.secret: the token has a line break or a control character within it, `+
			`so it cannot be a header's value; give the token alone, as text on one line (base64 -w0 does not wrap)`)
	}
}

func TestKeyAndTokenOfOneSecretRotateApart(t *testing.T) {
	for _, origin := range []string{"static", "SDS"} {
		t.Run(origin, func(t *testing.T) {
			f, name := newFixture(t, nil), filepath.Join(t.TempDir(), "secret")
			replace(t, name, "one\n")
			use := byName("both")
			if origin == "SDS" {
				replace(t, name+".json", fmt.Sprintf(`{"resources": [{"@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret",
					"name": "both", "generic_secret": {"secret": {"filename": %q}}}]}`, name))
				use = fromFile(t, "both", name+".json")
			} else {
				f.Define(f.s, tokenSecret("both", file(name)))
			}
			key, token := f.Key(f.s, use), f.Token(f.s, use)
			f.start()
			awaitKey(t, key, "one\n")
			awaitToken(t, token, "one")

			replace(t, name, "two\x00\ntwo")
			awaitKey(t, key, "two\x00\ntwo")
			f.awaitCount("sds.both.key_rotation_failed")
			wantToken(t, token, "one")
			if dump := f.Dump(); len(dump.GetStaticSecrets())+len(dump.GetDynamicActiveSecrets()) != 1 {
				t.Errorf("dump = %v, want the secret once", dump)
			}

			replace(t, name, "\n")
			awaitKey(t, key, missing)
			awaitToken(t, token, missing)
		})
	}
}

func TestKeyThatBeganAsTextTurnsBinaryQuietly(t *testing.T) {
	f, name := newFixture(t, nil), filepath.Join(t.TempDir(), "key")
	replace(t, name, "text")
	f.Define(f.s, tokenSecret("k", file(name)))
	h := f.Key(f.s, byName("k"))
	f.start()
	replace(t, name, "a\x00b")
	awaitKey(t, h, "a\x00b")
	if list := f.Overview(); len(list) != 1 || list[0].Kind != "key" || list[0].Problem != "" {
		t.Errorf("overview = %+v, want one sound key", list)
	}
}

func TestKeyWithParts(t *testing.T) {
	f, parted := newFixture(t, nil), tokenSecret("k", nil)
	parted.GetGenericSecret().Secrets = map[string]*corev3.DataSource{"a": inline("hunter2"), "b": inline("\x00")}
	f.Define(f.s, parted)
	h := f.Key(f.s, byName("k"))
	f.start()
	if key := load(t, h); string(key.Part("a")) != "hunter2" || string(key.Part("b")) != "\x00" || len(key.Part("c"))+len(key.Bytes()) > 0 {
		t.Error("the parts are not as defined")
	}
	if dump := f.Dump().String(); strings.Contains(dump, "hunter2") {
		t.Errorf("dump = %s", dump)
	}

	user := compiletest.NewResource(t)
	f.Token(user.Scope(), byName("k"))
	compiletest.WantProblem(t, user, "give each value a secret of its own")

	both := tokenSecret("both", inline("x"))
	both.GetGenericSecret().Secrets = parted.GetGenericSecret().GetSecrets()
	f.Define(user.Scope(), both)
	compiletest.WantProblem(t, user, "set only one of them")
}
