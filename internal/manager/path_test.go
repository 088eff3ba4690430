package manager

import (
	"strings"
	"testing"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
)

func TestTargetRules(t *testing.T) {
	const normalise, escaped = "normalize_path { value: true }", "path_with_escaped_slashes_action: "
	for _, tt := range []struct {
		config, target, want string
		wantStatus           int
	}{
		{"", "a/x/../%61//b", "a/x/../%61//b", 0},
		{"", "a/x#y", "", 400},
		{"", "/x", "", 400},
		{"", "a", "", 404},
		{normalise, "a/x/../%61/./b?/../%61", "a/a/b?/../%61", 0},
		{normalise, "a/%2e%2E/../x/..", "a/", 0},
		{normalise, `a/x\..\y%2f..`, "a/y%2f..", 0},
		{normalise, "a/x//../.hidden", "a/x/.hidden", 0},
		{normalise, "a/é<", "a/%C3%A9%3C", 0},
		{normalise, "a/%%32%65/100%", "a/%252e/100%25", 0},
		{normalise, "a/%00", "", 400},
		{"merge_slashes: true", "a///x////y//?a//b", "a/x/y/?a//b", 0},
		{escaped + "REJECT_REQUEST", "a/x%5cy", "", 400},
		{escaped + "REJECT_REQUEST", "a/x?%2F", "a/x?%2F", 0},
		{escaped + "UNESCAPE_AND_FORWARD " + normalise, "a/x%2F..%2fy", "a/y", 0},
		{escaped + "UNESCAPE_AND_REDIRECT", "a/x%2Fy?q", "/x/y?q", 307},
		{escaped + "UNESCAPE_AND_REDIRECT", "a/%2Fother.test", "", 400},
		{"strip_any_host_port: true", "[::1]:81/", "[::1]/", 0},
		{"strip_any_host_port: true", "[::1]/", "[::1]/", 0},
		{"strip_matching_host_port: true", "a:80/", "a/", 0},
		{"strip_matching_host_port: true", "a:81/", "a:81/", 0},
		{"strip_trailing_host_dot: true", "a.:81/", "a:81/", 0},
	} {
		rules := compileTargetRules(compiletest.NewResource(t).Scope(), compiletest.Parse(t, &hcmv3.HttpConnectionManager{}, tt.config))
		req := newRequest()
		req.Authority, req.Path = tt.target, ""
		if slash := strings.IndexByte(tt.target, '/'); slash >= 0 {
			req.Authority, req.Path = tt.target[:slash], tt.target[slash:]
		}
		resp := rules.normalise(req, 80)
		got, status := req.Authority+req.Path, 0
		if resp != nil {
			got, status = resp.Header.Get("location"), resp.Status
		}
		if got != tt.want || status != tt.wantStatus {
			t.Errorf("{%s} %s = %q, %d; want %q, %d", tt.config, tt.target, got, status, tt.want, tt.wantStatus)
		}
	}
}

// A route that matched a normalised path must mean the same to an upstream that normalises it again.
func FuzzCanonicalPathIsStable(f *testing.F) {
	for _, seed := range []string{"a/../b", "%2e%2e/", "%%32e", `\.\%5c`, "%2", "\xff", "\x00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, rest string) {
		once, ok := canonicalPath("/" + rest)
		if !ok {
			return
		}
		if twice, _ := canonicalPath(once); twice != once || strings.Contains(once+"/", "/../") {
			t.Errorf("%q became %q and then %q", "/"+rest, once, twice)
		}
	})
}
