package source_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/sourcetest"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestFaultyDefinitionsSayWhereAndWhy(t *testing.T) {
	for yaml, want := range map[string]string{
		"a: {}": `["a"]: no source is given`,
		"{billing: {file: x}, a: {from: biling}}":                       `did you mean "billing"`,
		"{a: {from: b}, b: {ca_bundle: {from: a}}}":                     "a -> b -> a",
		"a: {file: x, refresh: 1m}":                                     `["a"].refresh: this kind of source is not fetched`,
		"a: {url: {url: t}, refresh: 0s}":                               "at least 100ms",
		"a: {file: ~/token}":                                            "write the whole path",
		"a: {env: UNSET}":                                               "not set",
		"a: {env: $TOKEN}":                                              "give the name alone",
		"a: {file: \"-----BEGIN\\nx\"}":                                 "a file's content",
		"a: {ca_bundle: {file: x, optional: true}}":                     "only a named source",
		"a: {ca_bundle: {certificate: {cert: {file: x}}}}":              "comes without its CA",
		"a: {certificate: {cert: {ca_bundle: {file: x}}}}":              "gives a CA bundle, and text is needed",
		"a: {first_of: {sources: [{file: x}, {ca_bundle: {file: x}}]}}": "sources[1]: the source gives a CA bundle",
		"a: {first_of: {}}":                                             "the list is empty",
		"a b: {file: x}":                                                "cannot be a secret's name",
	} {
		if _, err := benchOf(nil).Compile(t, yaml); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", yaml, err, want)
		}
	}
}

func TestAReloadKeepsWhatIsUnchangedAndStopsWhatIsGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		providers := map[string]*provider{"kept": {life: time.Hour}, "old": {life: time.Hour}, "new": {life: time.Hour}, "outer": {life: time.Hour}}
		log := slog.New(slog.DiscardHandler)
		pool := source.NewPool(source.Options{Log: log, Stats: new(stats.Store).Root(), Drivers: benchOf(providers).Drivers})
		defer pool.Close()
		load := func(inner string) (*source.Set, *compile.Resource) {
			cfg, resource := new(secretsv1.Sources), compile.NewResource(compile.Env{Log: log}, "")
			yaml := "secrets: {a: {url: {url: kept}}, b: {url: {url: " + inner + "}}, c: {url: {url: outer, bearer: {from: b}}}}"
			if _, err := document.Decode("a.yaml", []byte(yaml), cfg); err != nil {
				t.Fatal(err)
			}
			return pool.Compile(resource.Scope(), cfg.GetSecrets(), ""), resource
		}
		_, first := load("old")
		wantEqual(t, "fetches before the start", providers["kept"].fetches(), 0)
		wantEqual(t, "start", first.Start(), nil)
		synctest.Wait()
		set, second := load("new")
		defer second.Release()
		wantEqual(t, "start", second.Start(), nil)
		first.Release()
		wantEqual(t, "unchanged", text(set.Lookup("a")), "kept1")
		wantEqual(t, "with a changed input", text(set.Lookup("c")), "outer2")
		time.Sleep(time.Hour)
		wantEqual(t, "fetches of what is gone", providers["old"].fetches(), 1)
		wantEqual(t, "the unchanged one goes on", set.Lookup("a").Status().Held, true)
	})
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// replace writes a file whole, as its owner should.
func replace(t *testing.T, directory, name string, data []byte) {
	t.Helper()
	path := filepath.Join(directory, name)
	wantEqual(t, "write", os.WriteFile(path+".new", data, 0o600), nil)
	wantEqual(t, "rename", os.Rename(path+".new", path), nil)
}

func TestAFileMayComeLateAndBeEmptied(t *testing.T) {
	directory := t.TempDir()
	feed := sourcetest.Bench{Directory: directory}.Start(t, "file: token")
	wantEqual(t, "names the file", strings.Contains(sourcetest.Lack(t, feed).Error(), filepath.Join(directory, "token")), true)
	replace(t, directory, "token", []byte("\ufeffone\r\n"))
	value := sourcetest.Next(t, feed, nil)
	wantEqual(t, "text", value.Text(), "one")
	wantEqual(t, "printed", fmt.Sprintf("%v %+v %#v", value, *value, value), "[redacted] [redacted] [redacted]")
	replace(t, directory, "token", []byte("\n"))
	wantEqual(t, "reason", sourcetest.Lack(t, feed).Error(), "it is empty")
}

func TestAKeyPairWaitsForBothHalves(t *testing.T) {
	directory, ca := t.TempDir(), must(devca.New("ca"))
	one, two := must(ca.Issue(devca.Subject{CommonName: "one"})), must(ca.Issue(devca.Subject{CommonName: "two"}))
	replace(t, directory, "crt", one.CertPEM)
	replace(t, directory, "key", one.KeyPEM)
	set := must(sourcetest.Bench{Directory: directory}.Compile(t, "{crt: {file: crt}, pair: {certificate: {cert: {from: crt}, key: {file: key}}}}"))
	first := sourcetest.Next(t, set.Lookup("pair"), nil)
	wantEqual(t, "expiry", first.Expires(), one.TLS.Leaf.NotAfter)

	chain := sourcetest.Next(t, set.Lookup("crt"), nil)
	replace(t, directory, "crt", two.CertPEM)
	sourcetest.Next(t, set.Lookup("crt"), chain)
	wantEqual(t, "value while the halves differ", sourcetest.Next(t, set.Lookup("pair"), nil), first)
	replace(t, directory, "key", two.KeyPEM)
	wantEqual(t, "subject", sourcetest.Next(t, set.Lookup("pair"), first).Certificate().Leaf.Subject.CommonName, "two")
}

func TestABundleNeverYieldsAKey(t *testing.T) {
	ca := must(devca.New("ca"))
	mixed := slices.Concat(must(ca.Issue(devca.Subject{})).KeyPEM, []byte("a remark\n"), ca.PEM())
	feed := sourcetest.Bench{Env: map[string]string{"CA": string(mixed)}}.Start(t, "ca_bundle: {env: CA}")
	if got := sourcetest.Next(t, feed, nil).Secret("ca").GetValidationContext().GetTrustedCa().GetInlineBytes(); !bytes.Equal(got, ca.PEM()) {
		t.Errorf("the bundle is %s", got)
	}
}

func TestAVariableMayBeUnsetWhereSomethingElseWillDo(t *testing.T) {
	set, err := sourcetest.Bench{Env: map[string]string{"SET": "second"}}.Compile(t,
		"{either: {first_of: {sources: [{env: UNSET}, {env: SET}]}}, spare: {certificate: {cert: {env: UNSET}}, optional: true}}")
	if err != nil {
		t.Fatal(err)
	}
	wantEqual(t, "text", sourcetest.Next(t, set.Lookup("either"), nil).Text(), "second")
	wantEqual(t, "says why", strings.Contains(sourcetest.Lack(t, set.Lookup("spare")).Error(), "not set"), true)
}

func TestAGeneratedCAOutlastsAFileInItsWay(t *testing.T) {
	directory := t.TempDir()
	replace(t, directory, "ca.pem", []byte("something else"))
	feed := sourcetest.Bench{Directory: directory}.Start(t, "generated_ca: {dns_names: [a.test], write_certificate_to: ca.pem}")
	wantEqual(t, "says why", strings.Contains(sourcetest.Lack(t, feed).Error(), "holds something else"), true)
	wantEqual(t, "remove", os.Remove(filepath.Join(directory, "ca.pem")), nil)
	sourcetest.Next(t, feed, nil)
}
