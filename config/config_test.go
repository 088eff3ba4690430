package config_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/router/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/tcp_proxy/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/blame"
	"github.com/sendling/sendling/internal/compile"
)

func read(t *testing.T, file, inline string) *config.Bootstrap {
	t.Helper()
	t.Chdir(t.TempDir())
	if err := os.WriteFile("envoy.yaml", []byte(file), 0o600); err != nil {
		t.Fatal(err)
	}
	bootstrap, err := config.Read(config.Source{Path: "envoy.yaml", YAML: inline})
	if err != nil {
		t.Fatal(err)
	}
	return bootstrap
}

func TestReport(t *testing.T) {
	bootstrap := read(t, `static_resources:
  listeners:
  - name: egress
    stat_prefix: a
    address:
      soket_address: {}
  clusters:
  - name: billing
    conect_timeout: 1s
    alt_stat_name: b
  - alt_stat_name: c
`, "")
	problem := func(path, cause string) error {
		return &compile.Problem{Path: compile.Path("static_resources." + path), Cause: cause, Fix: "fix"}
	}
	err := blame.Report(bootstrap, errors.Join(
		errors.New("not about a field"),
		errors.Join(problem("clusters[1].name", "a value is required"), problem("clusters[0].alt_stat_name", "two\nlines")),
		problem("clusters[0].connect_timeout", "this field is required"),
		problem("listeners[0].address", "a required field is missing"),
		problem("listeners[0].address", "no address is given"),
		problem("listeners[0].stat_prefix", "first"),
		problem("listeners[0].stat_prefix", "same path"),
		problem("listeners[0].stat_prefix.a[0]", "below"),
	))
	want := []string{
		`envoy.yaml:4: listener "egress": stat_prefix: first; fix`,
		`envoy.yaml:6: listener "egress": address.soket_address: unknown field; did you mean socket_address?`,
		`envoy.yaml:9: cluster "billing": conect_timeout: unknown field; did you mean connect_timeout?`,
		`envoy.yaml:10: cluster "billing": alt_stat_name: two\nlines; fix`,
		`envoy.yaml:11: static_resources.clusters[1].name: a value is required; fix`,
		`not about a field`,
	}
	if err == nil || !slices.Equal(strings.Split(err.Error(), "\n"), want) {
		t.Errorf("report:\n%v\nwant:\n%s", err, strings.Join(want, "\n"))
	}
}

func TestInlineYAMLIsMergedOverTheFile(t *testing.T) {
	bootstrap := read(t, "node:\n  id: a\n  cluster: b\nstatic_resources:\n  secrets:\n  - name: one",
		"static_resources:\n  secrets:\n  - name: two\n    bogus: 1\nnode: {id: c}")
	if node := bootstrap.Proto().GetNode(); node.GetId() != "c" || node.GetCluster() != "b" {
		t.Errorf("node = %v, want id c in cluster b", node)
	}
	for path, want := range map[string]string{
		"node.id":                          "--config-yaml:5: node.id",
		"node.cluster":                     "envoy.yaml:3: node.cluster",
		"admin":                            "envoy.yaml:1: admin",
		"static_resources.secrets[0]":      `envoy.yaml:6: secret "one"`,
		"static_resources.secrets[1].name": `--config-yaml:3: secret "two": name`,
	} {
		if got := bootstrap.Locate(path); got != want {
			t.Errorf("Locate(%s) = %s, want %s", path, got, want)
		}
	}
	if err := bootstrap.Err(); err == nil || !strings.HasPrefix(err.Error(), `--config-yaml:4: secret "two": bogus: unknown field`) {
		t.Errorf("report = %v", err)
	}
}

func TestUnreadableSources(t *testing.T) {
	for want, src := range map[string]config.Source{
		"no configuration is given":     {},
		"cannot read the configuration": {Path: filepath.Join(t.TempDir(), "absent.yaml")},
		"--config-yaml:1: invalid YAML": {YAML: "a: ["},
	} {
		if _, err := config.Read(src); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("Read(%v) = %v, want %q", src, err, want)
		}
	}
}

func TestPublicBootstrapsDecode(t *testing.T) {
	const corpus = "../../shared/corpus/bootstrap"
	if _, err := os.Stat(corpus); err != nil && os.Getenv("CI") == "" {
		t.Skipf("the corpus of public bootstraps is absent: %v", err)
	}
	decoded := 0
	err := fs.WalkDir(os.DirFS(corpus), ".", func(name string, entry fs.DirEntry, err error) error {
		// The files in configs/ are discovery responses, not bootstraps.
		if err != nil || entry.IsDir() || strings.Contains(name, "dynamic-config-fs/configs/") {
			return err
		}
		bootstrap, err := config.Read(config.Source{Path: filepath.Join(corpus, name)})
		if err == nil {
			err = bootstrap.Err()
		}
		if err != nil {
			t.Error(err)
		}
		decoded++
		return nil
	})
	if err != nil || decoded == 0 {
		t.Errorf("decoded %d files: %v", decoded, err)
	}
}
