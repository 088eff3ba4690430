package e2e

import (
	"fmt"
	"strconv"
	"testing"
)

const localLimitType = "filters.http.local_ratelimit.v3.LocalRateLimit"

func hourlyTokens(n int) string {
	return fmt.Sprintf("token_bucket: {max_tokens: %d, fill_interval: 3600s}", n)
}

func (c *client) wantStatuses(path string, headers []string, want ...int) (last reply) {
	c.t.Helper()
	for i, status := range want {
		last = c.get(path, headers...)
		wantEqual(c.t, fmt.Sprint("status ", i+1, " of ", path, headers), last.status, status)
	}
	return last
}

func TestLocalRateLimit(t *testing.T) {
	t.Parallel()
	const on, enforced = "filter_enabled: {default_value: {numerator: 100}}", "filter_enforced: {default_value: {numerator: 100}}"
	limited := func(prefix string, fields ...string) string {
		return routeWith("/"+prefix, "limit", typed(localLimitType, "stat_prefix: "+prefix, on, joinNonEmpty(fields)))
	}
	byUser := "rate_limits: [{actions: [{request_headers: {header_name: X-User, descriptor_key: user}}]}]"
	byHost := "descriptors: " + list(mapping("entries: [{key: source_cluster, value: test}]", hourlyTokens(1)))
	up := startUpstream(t, nil)
	p := startProxy(t, gateway(listener{
		filters: []string{extension("limit", localLimitType, "stat_prefix: all", on, enforced, hourlyTokens(2),
			"enable_x_ratelimit_headers: DRAFT_VERSION_03, enable_retry_after_header: true, rate_limited_as_resource_exhausted: true",
			"response_headers_to_add: [{header: {key: x-why, value: limit}}]")},
		virtualHosts: []string{mapping(`name: all, domains: ["*"]`, "rate_limits: [{actions: [{source_cluster: {}}]}]", "routes: "+list(
			limited("inherited", enforced, hourlyTokens(100), byHost),
			limited("ignored", enforced, hourlyTokens(100), byHost, "vh_rate_limits: IGNORE"),
			limited("watched", hourlyTokens(1), "request_headers_to_add_when_not_enforced: [{header: {key: x-over, value: 'yes'}}]"),
			limited("connection", enforced, hourlyTokens(1), "local_rate_limit_per_downstream_connection: true, status: {code: 503}"),
			limited("users", enforced, hourlyTokens(1), byUser, "always_consume_default_token_bucket: false, max_dynamic_descriptors: 2",
				"descriptors: "+list(
					mapping("entries: [{key: user}]", hourlyTokens(1)),
					mapping("entries: [{key: user, value: vip}]", hourlyTokens(3)),
					mapping("entries: [{key: user, value: trial}], shadow_mode: true", hourlyTokens(1)))),
			limited("cost", enforced, hourlyTokens(100), "descriptors: "+list(mapping("entries: [{key: generic_key, value: k}]", hourlyTokens(5))),
				"rate_limits: [{actions: [{generic_key: {descriptor_value: k}}], hits_addend: {format: '%REQ(x-cost)%'}}]"),
			mapping("match: {prefix: /staged}", "route: {cluster: up, rate_limits: [{stage: 1, actions: [{destination_cluster: {}}]}]}",
				"typed_per_filter_config: {limit: "+typed(localLimitType, "stat_prefix: staged, stage: 1", on, enforced, hourlyTokens(100),
					"descriptors: "+list(mapping("entries: [{key: destination_cluster, value: up}]", hourlyTokens(1))))+"}"),
			otherRoutes,
		))},
	}, up.cluster(h1)))
	c := p.client(h2)

	wantHeaders(t, c.get("/").header, "x-ratelimit-limit", "2", "x-ratelimit-remaining", "1", "retry-after", "")
	refused := c.wantStatuses("/", nil, 200, 429)
	refused.want(t, 429, "local_rate_limited")
	wantHeaders(t, refused.header, "x-why", "limit", "x-ratelimit-remaining", "0")
	if wait := must(strconv.Atoi(refused.header.Get("retry-after")))(t); wait < 3000 || wait > 3600 {
		t.Errorf("retry-after = %d, want the rest of the hour", wait)
	}
	wantHeaders(t, c.postText("/", "", "content-type", "application/grpc").header, "grpc-status", "8")
	p.waitStat("all.http_local_rate_limit.enforced", 2)

	c.wantStatuses("/watched", nil, 200, 200)
	wantHeaders(t, up.last(t).Header, "x-over", "yes")
	c.wantStatuses("/connection", nil, 200, 503)
	p.client(h2).wantStatuses("/connection", nil, 200, 503)

	user := func(name string) []string { return []string{"x-user", name} }
	c.wantStatuses("/users", user("vip"), 200, 200, 200, 429)
	c.wantStatuses("/users", user("trial"), 200, 200)
	p.waitStat("users.http_local_rate_limit.shadow_mode", 1)
	// The third name pushes the first one's bucket out.
	for _, name := range []string{"a", "b", "c", "a"} {
		c.wantStatuses("/users", user(name), 200, 429)
	}
	c.wantStatuses("/users", nil, 200, 429)
	c.wantStatuses("/cost", []string{"x-cost", "3"}, 200, 429)
	c.wantStatuses("/cost", []string{"x-cost", "2"}, 200, 429)
	c.wantStatuses("/staged", nil, 200, 429)
	c.wantStatuses("/inherited", nil, 200, 429)
	c.wantStatuses("/ignored", nil, 200, 200)
}
