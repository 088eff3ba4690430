package route_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/message"
)

const refused = "(refused)"

func substitution(field, pattern, replacement string) string {
	return fmt.Sprintf(`%s { pattern { regex: %q } substitution: %q }`, field, pattern, replacement)
}

func TestPathRewrites(t *testing.T) {
	regex := func(pattern, replacement string) string { return substitution("regex_rewrite", pattern, replacement) }
	const root = `prefix: "/"`
	tests := []struct{ match, action, path, want string }{
		{`prefix: "/api/"`, `prefix_rewrite: "/"`, "/api/a?b=/api/", "/a?b=/api/"},
		{`prefix: "/api" case_sensitive {}`, `prefix_rewrite: "/v2"`, "/API/a", "/v2/a"},
		{`path: "/a"`, `prefix_rewrite: "/b"`, "/a?", "/b?"},
		{`path_separated_prefix: "/a"`, `prefix_rewrite: "/b"`, "/a/c", "/b/c"},
		{`safe_regex { regex: "/a.*" }`, `prefix_rewrite: "/b"`, "/abc?d", "/b?d"},
		{`prefix: "/files"`, `prefix_rewrite: "/public/"`, "/files../key", refused},
		{`prefix: "/files"`, `prefix_rewrite: "/public/"`, "/files.%2E/key", refused},
		{`prefix: "/files"`, `prefix_rewrite: "/public"`, "/files/../key", "/public/../key"},
		{root, regex(`^/s/([^/]+)(/.*)$`, `\2/instance/\1x`), "/s/foo/v1?q", "/v1/instance/foox?q"},
		{root, regex(`one`, `$1\0\\`), "/one/one?one", `/$1one\/$1one\?one`},
		{root, regex(`^/api`, ``), "/api?q", "/?q"},
		{root, regex(`^/api`, ``), "/apihttp://other.test/", refused},
		{root, `path_rewrite: "/new/%REQ(plain)%"`, "/old?q", "/new/v2?q"},
		{root, `path_rewrite: "%REQ(absent)%"`, "/old?q", "/old?q"},
		{root, `path_rewrite: "/%REQ(spaced)%"`, "/", refused},
		{root, `path_rewrite: "/%REQ(query)%"`, "/", refused},
		{root, `path_rewrite: "/%REQ(token)%"`, "/", refused},
	}
	for _, tt := range tests {
		req := newRequest(tt.path, "plain: v2", "spaced: a b", "query: a?admin")
		req.Header.AddField(message.Field{Name: "token", Value: "secret", Secrecy: message.Credential})
		table := newTable(t, anyHost(`routes { match { `+tt.match+` } route { cluster: "c" `+tt.action+` } }`))
		got := refused
		if mustMatch(t, table, req).Forwarding().EditRequest(req, true) {
			got = req.Path
			if original := req.Header.Get("x-envoy-original-path"); original != tt.path {
				t.Errorf("%+v: original path = %q", tt, original)
			}
		}
		if got != tt.want {
			t.Errorf("%+v: path = %q", tt, got)
		}
	}
}

func TestHostRewrites(t *testing.T) {
	const forwarded, original = ` append_x_forwarded_host: true`, "x-envoy-original-host: example.test"
	type list = []string
	tests := []struct {
		action      string
		sent        list
		want        string
		wantHeaders list
	}{
		{`host_rewrite_literal: "b.test:1"`, nil, "b.test:1", list{original}},
		{`host_rewrite_literal: "b"` + forwarded, list{"x-forwarded-host: a"}, "b", list{original, "x-forwarded-host: a,example.test"}},
		{`host_rewrite_literal: "b"` + forwarded, list{"x-forwarded-host: a, example.test"}, "b", list{"x-forwarded-host: a, example.test", original}},
		{`auto_host_rewrite { value: true }` + forwarded, nil, "example.test", list{original, "x-forwarded-host: example.test"}},
		{`host_rewrite_header: "To"`, list{"to: a", "to: b"}, "a", list{"to: a", "to: b", original}},
		{`host_rewrite_header: "to"` + forwarded, nil, "example.test", nil},
		{`host_rewrite_header: "to"`, list{"to: user@a/b"}, refused, list{"to: user@a/b"}},
		{`host_rewrite: "%REQ(to)%.test"`, list{"to: a"}, "a.test", list{"to: a", original}},
		{substitution("host_rewrite_path_regex", `^/(.+)/.+$`, `\1`), nil, "in.path", list{original}},
		{substitution("host_rewrite_path_regex", `no match`, `a`), nil, refused, nil},
	}
	for _, tt := range tests {
		req := newRequest("/in.path/a?b/c", tt.sent...)
		got := refused
		if mustMatch(t, newTable(t, toCluster(tt.action)), req).Forwarding().EditRequest(req, true) {
			got = req.Authority
		}
		if got != tt.want || !slices.Equal(lines(&req.Header), tt.wantHeaders) {
			t.Errorf("%+v: got %q with %q", tt, got, lines(&req.Header))
		}
	}
}

func TestCredentialNeverBecomesTheHost(t *testing.T) {
	req := newRequest("/")
	req.Header.AddField(message.Field{Name: "token", Value: "secret", Secrecy: message.Credential})
	if mustMatch(t, newTable(t, toCluster(`host_rewrite_header: "token"`)), req).Forwarding().EditRequest(req, true) {
		t.Errorf("the request would go to %q", req.Authority)
	}
}

func TestWeightedClusterRewritesHost(t *testing.T) {
	req := newRequest("/")
	table := newTable(t, anyPath(`route { weighted_clusters { clusters { name: "c" weight { value: 1 } host_rewrite_literal: "own" } } }`))
	if !mustMatch(t, table, req).Forwarding().EditRequest(req, true) || req.Authority != "own" {
		t.Errorf("host = %q", req.Authority)
	}
}

func TestRedirects(t *testing.T) {
	tests := []struct{ action, authority, path, want string }{
		{`https_redirect: true`, "a:80", "/old?q", "301 https://a/old?q"},
		{`https_redirect: true`, "a:8080", "/old", "301 https://a:8080/old"},
		{`scheme_redirect: "wss" response_code: FOUND`, "a", "/old", "302 wss://a/old"},
		{`host_redirect: "b" response_code: SEE_OTHER`, "a:80", "/old", "303 http://b/old"},
		{`port_redirect: 81 response_code: TEMPORARY_REDIRECT`, "[::1]:80", "/old", "307 http://[::1]:81/old"},
		{`path_redirect: "new" response_code: PERMANENT_REDIRECT`, "a:80", "/old?q", "308 http://a:80/new?q"},
		{`path_redirect: "/new" strip_query: true`, "a", "/old?q", "301 http://a/new"},
		{`path_redirect: "/new?own" strip_query: true`, "a", "/old?q", "301 http://a/new?own"},
		{`path_redirect: "/new?own"`, "a", "/old?q", "301 http://a/new?own"},
		{`prefix_rewrite: "/new"`, "a", "/old/x?q", "301 http://a/new/x?q"},
		{`path_rewrite: "/%REQ(:method)%"`, "a", "/old?q", "301 http://a/GET?q"},
		{substitution("regex_rewrite", `^/old`, ``), "a", "/old.evil.test", "301 http://a/.evil.test"},
		{`https_redirect: true`, "a@evil.test", "/old", refused},
		{`https_redirect: true`, "a", "/old\r\nset-cookie: a", refused},
	}
	for _, tt := range tests {
		req := newRequest(tt.path, "x-forwarded-proto: http")
		req.Authority = tt.authority
		table := newTable(t, anyHost(`routes { match { prefix: "/old" } redirect { `+tt.action+` } }`))
		got := refused
		if resp, ok := mustMatch(t, table, req).Reply().Respond(req); ok {
			got = fmt.Sprint(resp.Status, " ", resp.Header.Get("location"))
		}
		if got != tt.want {
			t.Errorf("%+v: got %s", tt, got)
		}
	}
}

func TestTimeouts(t *testing.T) {
	const s, unset = time.Second, -1
	stream := func(fields string) string { return `max_stream_duration { ` + fields + ` }` }
	const headerMax = `grpc_timeout_header_max { seconds: 10 } `
	tests := []struct {
		action, sent          string
		wantRoute, wantStream time.Duration
		wantSent              string
	}{
		{``, "5S", 15 * s, unset, "5S"},
		{`timeout {}`, "", 0, unset, ""},
		{stream(`max_stream_duration { seconds: 60 }`), "", 0, 60 * s, "60000m"},
		{stream(`max_stream_duration {}`) + `timeout { seconds: 3 }`, "5S", 3 * s, 0, "5S"},
		{stream(headerMax), "5S", 0, 5 * s, "5000m"},
		{stream(headerMax), "99999999H", 0, 10 * s, "10000m"},
		{stream(headerMax), "soon", 0, unset, "soon"},
		{stream(`grpc_timeout_header_max {}`), "100H", 0, 100 * time.Hour, "360000S"},
		{stream(headerMax + `grpc_timeout_header_offset { seconds: 1 }`), "5S", 0, 4 * s, "4000m"},
		{stream(headerMax + `grpc_timeout_header_offset { seconds: 1 }`), "5m", 0, time.Nanosecond, "1m"},
		{`max_grpc_timeout {}`, "", 0, unset, ""},
		{`max_grpc_timeout { seconds: 10 }`, "1M", 10 * s, unset, "10000m"},
		{`max_grpc_timeout { seconds: 10 } grpc_timeout_offset { seconds: 1 }`, "5S", 4 * s, unset, "4000m"},
	}
	for _, tt := range tests {
		req := newRequest("/", "content-type: application/grpc", "grpc-timeout: "+tt.sent)
		entry := mustMatch(t, newTable(t, toCluster(tt.action)), req)
		gotStream, set := entry.MaxStreamDuration(req)
		if !set {
			gotStream = unset
		}
		entry.Forwarding().EditRequest(req, true)
		gotRoute := entry.Forwarding().Timeout(req)
		if gotRoute > 0 {
			entry.Forwarding().AnnounceTimeout(req, gotRoute, false)
		}
		if gotSent := req.Header.Get("grpc-timeout"); gotRoute != tt.wantRoute || gotStream != tt.wantStream || gotSent != tt.wantSent {
			t.Errorf("%+v: got %v, %v and %q", tt, gotRoute, gotStream, gotSent)
		}
	}
}

func TestRouteSettingsOverrideTheHosts(t *testing.T) {
	table := newTable(t, anyHost(`retry_policy { num_retries { value: 2 } } per_request_buffer_limit_bytes { value: 10 }
		routes { match { prefix: "/own" } request_body_buffer_limit { value: 20 } route { cluster: "c" retry_policy {} idle_timeout {}
			upgrade_configs { upgrade_type: "WebSocket" } upgrade_configs { upgrade_type: "CONNECT" enabled {} } } }
		routes { match { prefix: "/" } route { cluster: "c" } }`))
	for path, want := range map[string]string{
		"/own": "retries 1, buffer 20, idle 0s true, websocket true true, connect false true",
		"/":    "retries 2, buffer 10, idle 0s false, websocket false false, connect false false",
	} {
		req := newRequest(path)
		entry := mustMatch(t, table, req)
		got := fmt.Sprintf("retries %d, buffer %d, idle %s, websocket %s, connect %s", entry.Forwarding().Retry.Retries,
			entry.Forwarding().BufferLimit(req), pair(entry.IdleTimeout()), pair(entry.Upgrade("websocket")), pair(entry.Upgrade("connect")))
		if got != want {
			t.Errorf("%s: %s, want %s", path, got, want)
		}
	}
}

func pair[T any](value T, set bool) string { return fmt.Sprint(value, set) }
