package router_test

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/message"
)

const resetText = "upstream connect error or disconnect/reset before headers. "

// inBubble runs a subtest on a fake clock.
func inBubble(t *testing.T, name string, test func(t *testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

func TestReplies(t *testing.T) {
	type list = []string
	const plain = "content-type: text/plain"
	const edit = `response_headers_to_add { header { key: "a" value: "1" } } include_attempt_count_in_response: true`
	errBody := errors.New("the request's body was cut short")
	refusedByFilter := func(req *message.Request) (*message.Response, error) {
		return message.LocalReply(req, 401, "", "by_filter"), nil
	}
	tests := []struct {
		name        string
		config      config
		upstream    step
		want        outcome
		wantHeaders list
		wantCounted list
	}{
		{name: "upstream's", config: config{host: edit}, upstream: after(120*time.Millisecond, answer(201)),
			want:        outcome{status: 201, details: "via_upstream", elapsed: 120 * time.Millisecond},
			wantHeaders: list{"x-envoy-upstream-service-time: 120", "a: 1", "x-envoy-attempt-count: 1"}},
		{name: "upstream filter's, which the connection manager edits", config: config{host: edit}, upstream: refusedByFilter,
			want: outcome{status: 401, details: "by_filter"}, wantHeaders: list{"x-envoy-attempt-count: 1"}},
		{name: "no cluster", config: config{route: `route { cluster: "other" }`},
			want: outcome{status: 503, flags: "NC", details: "cluster_not_found"}, wantCounted: list{"no_cluster"}},
		{name: "no cluster header", config: config{route: `route { cluster_header: "to" cluster_not_found_response_code: NOT_FOUND }`},
			want: outcome{status: 404, flags: "NC", details: "cluster_not_found"}, wantCounted: list{"no_cluster"}},
		{name: "direct response", config: config{host: edit, route: `direct_response { status: 418 body { inline_string: "tea" } }`},
			want: outcome{status: 418, body: "tea", details: "direct_response"}, wantHeaders: list{plain}, wantCounted: list{"rq_direct_response"}},
		{name: "redirect", config: config{route: `redirect { https_redirect: true }`},
			want:        outcome{status: 301, details: "direct_response"},
			wantHeaders: list{"location: https://example.test/path"}, wantCounted: list{"rq_direct_response", "rq_redirect"}},
		{name: "invalid rewrite", config: config{action: `regex_rewrite { pattern { regex: "/" } }`},
			want: outcome{status: 400, details: "invalid_rewrite"}},
		{name: "no endpoint", upstream: fail(message.ErrNoHealthyUpstream),
			want: outcome{status: 503, body: "no healthy upstream", flags: "UH", details: "no_healthy_upstream"}, wantHeaders: list{plain}},
		{name: "connection refused", upstream: fail(&message.UpstreamError{Reason: message.ConnectFailure, Transport: "delayed connect error: Connection refused"}),
			want: outcome{
				status: 503, flags: "UF",
				body:    resetText + "reset reason: remote connection failure, transport failure reason: delayed connect error: Connection refused",
				details: "upstream_reset_before_response_started{remote_connection_failure|delayed_connect_error:_Connection_refused}",
			}, wantHeaders: list{plain}},
		{name: "protocol error", upstream: reset(message.ProtocolError, true),
			want:        outcome{status: 502, body: resetText + "reset reason: protocol error", flags: "UPE", details: "upstream_reset_before_response_started{protocol_error}"},
			wantHeaders: list{plain}},
		{name: "overflow", upstream: reset(message.Overflow, false),
			want:        outcome{status: 503, body: resetText + "reset reason: overflow", flags: "UO", details: "upstream_reset_before_response_started{overflow}"},
			wantHeaders: list{plain, "x-envoy-overloaded: true"}},
		{name: "idle timeout", upstream: fail(message.IdleTimeout), want: outcome{err: message.IdleTimeout}},
		{name: "request body", upstream: fail(errBody), want: outcome{err: errBody}},
	}
	for _, tt := range tests {
		inBubble(t, tt.name, func(t *testing.T) {
			f := newFixture(t, tt.config, tt.upstream)
			if got, headers := f.do(f.request()); got != tt.want || !slices.Equal(headers, tt.wantHeaders) {
				t.Errorf("got %+v with %q\nwant %+v with %q", got, headers, tt.want, tt.wantHeaders)
			}
			f.wantCounted(tt.wantCounted...)
		})
	}
}

// wantCounted checks that rq_total and the named counters, and no others, stand at one.
func (f *fixture) wantCounted(names ...string) {
	f.t.Helper()
	for _, counter := range f.stats.Counters() {
		var want uint64
		if counter.Name == "rq_total" || slices.Contains(names, counter.Name) {
			want = 1
		}
		if got := counter.Stat.Value(); got != want {
			f.t.Errorf("%s = %d, want %d", counter.Name, got, want)
		}
	}
}

func TestNoRoute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, config{})
		req := f.request()
		req.Authority = "elsewhere"
		if got, _ := f.do(req); got != (outcome{status: 404, flags: "NR", details: "route_not_found"}) {
			t.Errorf("got %+v", got)
		}
		f.wantCounted("no_route")
	})
}

func TestRequestHeaders(t *testing.T) {
	type list = []string
	const expected, rewrites = "x-envoy-expected-rq-timeout-ms: ", `prefix_rewrite: "/new/" host_rewrite_literal: "b"`
	tests := []struct {
		name       string
		config     config
		sent, want list
	}{
		{"default", config{}, list{"a: 1"}, list{"a: 1", expected + "15000"}},
		{"no timeout", config{action: "timeout {}"}, nil, nil},
		{"per-try timeout", config{action: "retry_policy { per_try_timeout { seconds: 2 } }"}, nil, list{expected + "2000"}},
		{"per-try timeout beyond the route's", config{action: "retry_policy { per_try_timeout { seconds: 20 } }"}, nil, list{expected + "15000"}},
		{"rewrites", config{action: rewrites}, nil, list{"x-envoy-original-host: example.test", "x-envoy-original-path: /path", expected + "15000"}},
		{"suppressed", config{router: "suppress_envoy_headers: true", action: rewrites}, nil, nil},
		{"attempt count", config{host: "include_request_attempt_count: true"}, list{"x-envoy-attempt-count: 9"}, list{expected + "15000", "x-envoy-attempt-count: 1"}},
		{"control headers", config{}, list{
			"x-envoy-upstream-rq-timeout-ms: 500", "x-envoy-upstream-rq-per-try-timeout-ms: 200", "x-envoy-retry-on: 5xx", "x-envoy-max-retries: 2",
			"x-envoy-retry-grpc-on: internal", "x-envoy-retriable-status-codes: 418", "x-envoy-retriable-header-names: a",
			"x-envoy-upstream-rq-timeout-alt-response: 1", "x-envoy-upstream-alt-stat-name: a", "x-envoy-internal: true",
		}, list{"x-envoy-internal: true", expected + "200"}},
		{"malformed control header", config{}, list{"x-envoy-upstream-rq-timeout-ms: -1"}, list{expected + "15000"}},
		{"enormous timeout", config{}, list{"x-envoy-upstream-rq-timeout-ms: 18446744073709551615"}, list{expected + "9223372036854"}},
		{"control header from the route", config{host: `request_headers_to_add { header { key: "x-envoy-upstream-rq-timeout-ms" value: "7" } }`}, nil, list{expected + "7"}},
		{"expectation replaced", config{}, list{expected + "300"}, list{expected + "15000"}},
		{"expectation respected", config{router: "respect_expected_rq_timeout: true"}, list{expected + "300", "x-envoy-upstream-rq-timeout-ms: 500"}, list{expected + "300"}},
	}
	for _, tt := range tests {
		inBubble(t, tt.name, func(t *testing.T) {
			var seen [][]string
			f := newFixture(t, tt.config, record(&seen, answer(200)))
			if got, _ := f.do(f.request(tt.sent...)); got.status != 200 || !slices.Equal(seen[0], tt.want) {
				t.Errorf("status %d, and the upstream saw %q, want %q", got.status, seen, tt.want)
			}
		})
	}
}

func TestStrictHeaders(t *testing.T) {
	const strict = `strict_check_headers: ["x-envoy-max-retries", "x-envoy-retry-on", "x-envoy-retry-grpc-on"]`
	for _, tt := range []struct {
		name, value string
		valid       bool
	}{
		{"x-envoy-max-retries", "3", true},
		{"x-envoy-max-retries", "many", false},
		{"x-envoy-retry-on", "5xx, reset", true},
		{"x-envoy-retry-on", "5xx,unavailable", false},
		{"x-envoy-retry-grpc-on", "unavailable", true},
		{"x-envoy-upstream-rq-timeout-ms", "unchecked", true},
	} {
		inBubble(t, tt.name+"="+tt.value, func(t *testing.T) {
			want := outcome{status: 200, details: "via_upstream"}
			if !tt.valid {
				want = outcome{status: 400, body: "invalid header '" + tt.name + "' with value '" + tt.value + "'",
					flags: "IH", details: "request_headers_failed_strict_check{" + tt.name + "}"}
			}
			f := newFixture(t, config{router: strict}, answer(200))
			if got, _ := f.do(f.request(tt.name + ": " + tt.value)); got != want {
				t.Errorf("got %+v, want %+v", got, want)
			}
		})
	}
}

func TestClusterGetsTheRequestItselfAndTheRoutesOptions(t *testing.T) {
	var sent *message.Request
	f := newFixture(t, config{
		router: `upstream_http_filters { name: "codec"
			typed_config { [type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec] {} } }`,
		action: `priority: HIGH auto_host_rewrite { value: true } timeout {}`,
	}, func(req *message.Request) (*message.Response, error) {
		sent = req
		return message.NewResponse(200), nil
	})
	req := f.request("x-forwarded-proto: https")
	f.do(req)
	if sent != req || req.Scheme != "https" {
		t.Errorf("forked = %t, scheme = %q", sent != req, req.Scheme)
	}
	if !f.options.HighPriority || !f.options.AutoHostRewrite || f.options.Filters == nil {
		t.Errorf("options = %+v", f.options)
	}
}
