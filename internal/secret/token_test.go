package secret_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/secret"
)

func TestTokenText(t *testing.T) {
	tests := []struct{ name, data, want string }{
		{"echo", "Bearer abc\n", "Bearer abc"},
		{"Notepad", "\ufeff abc \r\n", "abc"},
		{"PowerShell", "\xff\xfea\x00b\x00\r\x00\n\x00", "ab"},
		{"big-endian UTF-16", "\xfe\xff\x00a\x00b", "ab"},
		{"copied from a page", "\u00a0\u200babc\u200b\u200e\n", "abc"},
		{"a newline alone", "\n", missing},
		{"nothing", "", missing},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			f := newFixture(t, nil)
			h := f.staticToken(inline(tt.data))
			f.start()
			wantToken(t, h, tt.want)
			if gate := f.resource.Gates()[0]; !gate.IsSettled() || gate.IsOpen() != (tt.want != missing) {
				t.Errorf("gate %v: settled %t, open %t", gate, gate.IsSettled(), gate.IsOpen())
			}
		})
	}
}

func TestStaticProblems(t *testing.T) {
	use := func(name string) *tlsv3.SdsSecretConfig { return &tlsv3.SdsSecretConfig{Name: name} }
	unset := &corev3.DataSource{Specifier: &corev3.DataSource_EnvironmentVariable{EnvironmentVariable: "SENDLING_TEST_UNSET"}}
	tests := []struct {
		name string
		do   func(f *fixture)
		want string
	}{
		{"unknown name", func(f *fixture) { f.Token(f.s, use("c")) }, `name: no static secret is named "c"; use one of "a", "b"`},
		{"another kind", func(f *fixture) { f.Trust(f.s, use("a")) }, `"a" is a generic_secret, and a validation_context is needed`},
		{"defined twice", func(f *fixture) { f.Define(f.s, tokenSecret("a", inline("x"))) }, `another generic_secret is named "a"`},
		{"no name", func(f *fixture) { f.Define(f.s, tokenSecret("", inline("x"))) }, "has no name"},
		{"no content", func(f *fixture) { f.Define(f.s, &tlsv3.Secret{Name: "c"}) }, "has no content"},
		{"no file", func(f *fixture) { f.staticToken(file("no-such-file")) }, "generic_secret.secret.filename: open no-such-file"},
		{"no variable", func(f *fixture) { f.staticToken(unset) }, "SENDLING_TEST_UNSET is not set"},
		{"two lines", func(f *fixture) { f.staticToken(inline("hunter2\nmore")) }, "cannot be a header's value"},
		{"content as a file name", func(f *fixture) { f.staticToken(file("-----BEGIN hunter2")) }, "use inline_string"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			f := newFixture(t, nil)
			f.Define(f.s, tokenSecret("b", inline("x")))
			f.Define(f.s, tokenSecret("a", inline("x")))
			tt.do(f)
			compiletest.WantProblem(t, f.resource, tt.want)
			if problems := f.resource.Problems(); len(problems) != 1 || strings.Contains(problems[0].Error(), "hunter2") {
				t.Errorf("problems = %v, want one that quotes no secret", problems)
			}
		})
	}
}

func TestSecretsDoNotPrint(t *testing.T) {
	f := newFixture(t, nil)
	leaf := issue(t, newCA(t), devca.Subject{})
	cert := load(t, f.InlineCertificate(f.s, certificateSecret("", leaf).GetTlsCertificate()))
	token := secret.NewToken("hunter2", time.Time{})
	for _, value := range []any{token, *token, cert, *cert} {
		for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d"} {
			if got := fmt.Sprintf(verb, value); got != "[redacted]" {
				t.Errorf("%T with %s = %s", value, verb, got)
			}
			if got := fmt.Sprintf(verb, struct{ hidden any }{value}); strings.Contains(got, "hunter2") {
				t.Errorf("%T in an unexported field, with %s = %s", value, verb, got)
			}
		}
		if got, err := json.Marshal(value); string(got) != `"[redacted]"` {
			t.Errorf("%T as JSON = %s, %v", value, got, err)
		}
		if got := slog.AnyValue(value).Resolve(); got.Kind() != slog.KindString || got.String() != "[redacted]" {
			t.Errorf("%T in a log = %v", value, got)
		}
	}
}

func TestTokenFile(t *testing.T) {
	name := filepath.Join(t.TempDir(), "token")
	replace(t, name, "hunter1\n")
	f := newFixture(t, nil)
	h := f.staticToken(file(name))
	f.start()

	changed := h.Changed()
	check(t, os.WriteFile(name, []byte("hunter2\n"), 0o600))
	awaitToken(t, h, "hunter2")
	<-changed

	replace(t, name, "hunter3\nhunter3")
	f.awaitCount("sds.token.key_rotation_failed")
	wantToken(t, h, "hunter2")

	replace(t, name, "\n")
	awaitToken(t, h, missing)
	replace(t, name, "hunter4")
	awaitToken(t, h, "hunter4")
	replace(t, name, "hunter5")
	awaitToken(t, h, "hunter5")

	f.Close()
	if f.log.Count(`level=INFO msg="secret rotated" secret=token`) == 0 || f.log.Count("hunter") > 0 {
		t.Errorf("log = %s, want rotations and no value", &f.log)
	}
}

// manualSource hands its sink to the test.
type manualSource struct {
	sinks   chan secret.TokenSink
	stopped chan struct{}
}

func newManualSource() *manualSource {
	return &manualSource{sinks: make(chan secret.TokenSink, 1), stopped: make(chan struct{})}
}

func (m *manualSource) Run(ctx context.Context, sink secret.TokenSink) {
	m.sinks <- sink
	<-ctx.Done()
	close(m.stopped)
}

func TestFetchedTokenIsSharedUntilTheLastRelease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, second := newFixture(t, nil), compiletest.NewResource(t)
		source, unused := newManualSource(), newManualSource()
		h := f.FetchedToken(f.s, "idp", "key", source)
		if f.FetchedToken(second.Scope(), "other name", "key", unused) != h || f.FetchedToken(f.s, "idp", "other key", newManualSource()) == h {
			t.Error("handles are not shared by key")
		}
		if time.Sleep(time.Hour); len(source.sinks) > 0 || f.resource.Gates()[0].IsSettled() {
			t.Error("something began before Start")
		}
		f.start()
		f.resource.Release()
		if synctest.Wait(); isClosed(source.stopped) || len(source.sinks) != 1 || len(unused.sinks) > 0 {
			t.Error("the first source alone must run while a user is left")
		}
		second.Release()
		<-source.stopped
	})
}

func TestFetchedTokenThroughAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, source := newFixture(t, nil), newManualSource()
		h := f.FetchedToken(f.s, "idp", "key", source)
		f.start()
		sink, gate := <-source.sinks, f.resource.Gates()[0]
		for range 14 {
			sink.Fail(errors.New("connection refused"))
			time.Sleep(time.Second)
		}
		if gate.IsSettled() || gate.String() != `token "idp": connection refused` || f.log.Count("level=WARN") != 1 {
			t.Errorf("gate = %v, settled %t; log = %s", gate, gate.IsSettled(), &f.log)
		}
		time.Sleep(time.Second)
		if synctest.Wait(); !gate.IsSettled() || gate.IsOpen() {
			t.Error("the wait did not end at 15 s")
		}

		sink.Set(secret.NewToken("one", time.Now().Add(4*time.Second)))
		changed := h.Changed()
		sink.Fail(errors.New("down again"))
		sink.Set(secret.NewToken("bad\r\n", time.Time{}))
		sink.Set(secret.NewToken("stale", time.Now().Add(-time.Second)))
		time.Sleep(4*time.Second - time.Nanosecond)
		if wantToken(t, h, "one"); !gate.IsOpen() || isClosed(changed) {
			t.Error("failures disturbed the token")
		}
		time.Sleep(time.Nanosecond)
		wantToken(t, h, missing)
		<-changed

		sink.Set(secret.NewToken("two", time.Now().Add(time.Second)))
		f.Close()
		wantToken(t, h, "two")
		time.Sleep(time.Second)
		wantToken(t, h, missing)
	})
}
