package kubernetes

import (
	"net/url"
	"path"
	"strings"
	"testing"
)

func TestNamesHaveOneCanonicalForm(t *testing.T) {
	for text, want := range map[string]string{
		"kubernetes://web":                  "kubernetes://home/web",
		"kubernetes://pay/web.example-1":    "kubernetes://pay/web.example-1",
		"kubernetes://web-cacert":           "kubernetes://home/web-cacert",
		"kubernetes://web-cacert-cacert":    "kubernetes://home/web-cacert-cacert",
		"configmap://pay/ca":                "configmap://pay/ca",
		"configmap://pay/ca-cacert":         "configmap://pay/ca",
		"configmap://pay/ca-cacert-cacert":  "configmap://pay/ca-cacert-cacert",
		"kubernetes://pay-cacert/something": "kubernetes://pay-cacert/something",
	} {
		name, ok := ParseName(text)
		if got := name.Canonical("home"); !ok || got != want {
			t.Errorf("%s is %s (%v), want %s", text, got, ok, want)
		}
		if wantBundle := name.ConfigMap || strings.HasSuffix(text, "-cacert"); name.Bundle != wantBundle {
			t.Errorf("%s: Bundle is %v", text, name.Bundle)
		}
	}
}

func TestOnlyDNSNamesAreNames(t *testing.T) {
	for _, rest := range []string{
		"", "/", "/a", "a/", "a/b/c", "../a", "a/..", "a/.", "a.b/c", "A", "a_b", "a b", "a?watch=1", "a#b", "a%2Fb", "a,metadata.name=b",
		"a\n", "-a", "a-", "a..b", "-cacert", "a.-cacert", "é", strings.Repeat("a", 254), strings.Repeat("a", 64) + "/a",
	} {
		if name, ok := ParseName("kubernetes://" + rest); ok {
			t.Errorf("%q was read as %+v", rest, name)
		}
	}
	for _, text := range []string{"web", "configmap://ca", "Kubernetes://web", "kubernetes-gateway://a/b"} {
		if name, ok := ParseName(text); ok {
			t.Errorf("%q was read as %+v", text, name)
		}
	}
}

func FuzzParseName(f *testing.F) {
	f.Add("kubernetes://a/b-cacert")
	f.Add("configmap://a/b.c-cacert-cacert")
	f.Fuzz(func(t *testing.T, text string) {
		name, ok := ParseName(text)
		if !ok {
			return
		}
		again, ok := ParseName(name.Canonical("home"))
		if name.Namespace == "" {
			name.Namespace = "home"
		}
		if !ok || again != name {
			t.Errorf("%+v is read back as %+v", name, again)
		}
		for _, part := range []string{name.Namespace, name.Object} {
			if url.QueryEscape(part) != part || path.Clean("/"+part) != "/"+part {
				t.Errorf("%q means more in a URL", part)
			}
		}
	})
}
