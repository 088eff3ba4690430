package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/structpb"
)

// limitService is a rate limit service on grpc-go, whose answer the test sets.
type limitService struct {
	rlsv3.UnimplementedRateLimitServiceServer
	address string
	answer  atomic.Pointer[rlsv3.RateLimitResponse]
	asked   chan string
}

const limitServiceConfig = "timeout: 60s, rate_limit_service: {transport_api_version: V3, grpc_service: {envoy_grpc: {cluster_name: limits}}}"

func startLimitService(t *testing.T) *limitService {
	l, server := must(net.Listen("tcp4", "127.0.0.1:0"))(t), grpc.NewServer()
	s := &limitService{address: l.Addr().String(), asked: make(chan string, 100)}
	s.answer.Store(&rlsv3.RateLimitResponse{OverallCode: rlsv3.RateLimitResponse_OK})
	rlsv3.RegisterRateLimitServiceServer(server, s)
	serveGRPC(server, l)
	t.Cleanup(server.Stop)
	return s
}

func (s *limitService) cluster() cluster {
	return cluster{name: "limits", endpoints: []string{s.address}, protocol: h2}
}

func (s *limitService) ShouldRateLimit(ctx context.Context, req *rlsv3.RateLimitRequest) (*rlsv3.RateLimitResponse, error) {
	text := req.GetDomain()
	for _, descriptor := range req.GetDescriptors() {
		text += " |"
		for _, entry := range descriptor.GetEntries() {
			text += " " + entry.GetKey() + "=" + entry.GetValue()
		}
		if limit := descriptor.GetLimit(); limit != nil {
			text += fmt.Sprint(" limit:", limit.GetRequestsPerUnit(), "/", limit.GetUnit())
		}
		if hits := descriptor.GetHitsAddend(); hits != nil {
			text += fmt.Sprint(" hits:", hits.GetValue(), "/", descriptor.GetIsNegativeHits())
		}
	}
	if _, bounded := ctx.Deadline(); bounded && req.GetDomain() == "slow" {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	s.asked <- text
	if answer := s.answer.Load(); answer != nil {
		return answer, nil
	}
	return nil, errors.New("out of order")
}

func (s *limitService) wantAsked(t *testing.T, want string) {
	t.Helper()
	wantEqual(t, "question", receive(t, "a question", s.asked), want)
}

func TestRateLimitDescriptors(t *testing.T) {
	t.Parallel()
	const perRoute = "filters.http.ratelimit.v3.RateLimitPerRoute"
	rule := func(actions ...string) string { return "{actions: " + list(actions...) + "}" }
	named := func(value string) string { return "actions: [{generic_key: {descriptor_value: " + value + "}}]" }
	zoneOf := func(source string) string {
		return "{metadata: {descriptor_key: zone, source: " + source + ", metadata_key: {key: place, path: [{key: zone}]}}}"
	}
	const formatted = "descriptor_value: '%REQ(x-user)%', default_value: nobody"
	everyAction := list(
		rule("{source_cluster: {}}", "{destination_cluster: {}}", "{remote_address: {}}", "{masked_remote_address: {v4_prefix_mask_len: 8}}"),
		rule("{request_headers: {header_name: x-user, descriptor_key: user}}", "{request_headers: {header_name: x-none, descriptor_key: none, skip_if_absent: true}}",
			"{query_parameters: {query_parameter_name: q, descriptor_key: q}}"),
		rule("{generic_key: {descriptor_value: dropped}}", "{request_headers: {header_name: x-none, descriptor_key: none}}"),
		rule("{request_headers: {header_name: authorization, descriptor_key: injected}}"),
		rule("{header_value_match: {descriptor_value: h, headers: [{name: x-none}], expect_match: false}}",
			"{query_parameter_value_match: {descriptor_value: q, query_parameters: [{name: q, string_match: {exact: a b}}]}}",
			"{remote_address_match: {descriptor_value: '%REQ(x-none)%', default_value: near, address_matcher: {ranges: [{address_prefix: 127.0.0.0, prefix_len: 8}]}}}"),
		rule("{metadata: {descriptor_key: team, source: ROUTE_ENTRY, metadata_key: {key: own, path: [{key: team}]}}}",
			"{dynamic_metadata: {descriptor_key: plan, metadata_key: {key: set, path: [{key: plan}]}}}",
			"{metadata: {descriptor_key: zone, default_value: any, metadata_key: {key: set, path: [{key: zone}]}}}"),
		mapping(named("dynamic"), "limit: {dynamic_metadata: {metadata_key: {key: set, path: [{key: limit}]}}}"),
		mapping(named("fixed"), "limit: {rate_limit: {requests_per_unit: 3, unit: DAY}}"),
		mapping(named("other_stage"), "stage: 2"),
		mapping(named("switched"), "disable_key: extra"))
	service := startLimitService(t)
	up := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("x-used", "42") })
	placed := up.cluster(h1)
	placed.fields = "metadata: {filter_metadata: {place: {zone: all}}}"
	p := startProxy(t, strings.Replace(bootstrap{
		secrets: []string{staticToken("token", inline(newSecret()))},
		listeners: []listener{{
			filters: []string{
				injector("{name: token}"),
				extension("set", "filters.http.set_metadata.v3.Config",
					"metadata: [{metadata_namespace: set, value: {plan: gold, limit: {requests_per_unit: 7, unit: HOUR}}}]"),
				extension("limit", "filters.http.ratelimit.v3.RateLimit", "domain: api", limitServiceConfig),
				extension("inside", "filters.http.ratelimit.v3.RateLimit", "domain: inside, request_type: internal", limitServiceConfig),
			},
			virtualHosts: []string{mapping(`name: all, domains: ["*"]`, "rate_limits: [{"+named("host")+"}]", "routes: "+list(
				"{match: {prefix: /every}, metadata: {filter_metadata: {own: {team: blue}}}, route: {cluster: up, rate_limits: "+everyAction+"}}",
				"{match: {prefix: /both}, route: {cluster: up, include_vh_rate_limits: true, rate_limits: [{"+named("route")+"}]}}",
				routeWith("/defaults", "limit", typed(perRoute, "rate_limits: "+list(rule(
					"{masked_remote_address: {v6_prefix_mask_len: 48}}", "{generic_key: {"+formatted+"}}",
					"{header_value_match: {"+formatted+", headers: [{name: ':path'}]}}",
					"{query_parameter_value_match: {"+formatted+", query_parameters: [{name: q}]}}")))),
				routeWith("/placed", "limit", typed(perRoute, "override_option: INCLUDE_POLICY", "rate_limits: "+list(
					rule(zoneOf("CLUSTER_ENTRY")), mapping("apply_on_stream_done: true", "actions: "+list(zoneOf("CLUSTER_LOCALITY_ENTRY")))))),
				routeWith("/ignored", "limit", typed(perRoute, "vh_rate_limits: IGNORE")),
				routeWith("/own", "limit", typed(perRoute, "domain: own", "rate_limits: "+list(
					mapping(named("before"), "hits_addend: {number: 2, is_negative_hits: true}"),
					mapping(named("after"), "apply_on_stream_done: true, hits_addend: {format: '%RESP(x-used)%'}")))),
				otherRoutes))},
		}},
		clusters: []cluster{placed, service.cluster()},
		fields: `layered_runtime: {layers: [{name: base, static_layer: {
			envoy.reloadable_features.enable_formatter_for_ratelimit_action_descriptor_value: true}}, {name: operator, admin_layer: {}}]}`,
	}.String(), "{lb_endpoints:", "{metadata: {filter_metadata: {place: {zone: east}}}, lb_endpoints:", 1))
	c := p.client(h1)

	const every = "api | source_cluster=test destination_cluster=up remote_address=127.0.0.1 masked_remote_address=127.0.0.0/8" +
		" | user=a!b q=a b | header_match=h query_match=q remote_address_match=near | team=blue plan=gold zone=any" +
		" | generic_key=dynamic limit:7/HOUR | generic_key=fixed limit:3/DAY"
	c.get("/every?q=a%20b", "x-user", "a\xffb").want(t, 200, "")
	service.wantAsked(t, every+" | generic_key=switched")
	p.modifyRuntime("ratelimit.extra.http_filter_enabled=0")
	c.get("/every?q=a%20b", "x-user", "a\xffb")
	service.wantAsked(t, every)
	c.get("/defaults?q=1", "x-forwarded-for", "2001:db8:1:2::3")
	service.wantAsked(t, "api | masked_remote_address=2001:db8:1::/48 generic_key=nobody header_match=nobody query_match=nobody")
	c.get("/defaults?q=1", "x-user", "ann")
	service.wantAsked(t, "api | masked_remote_address=127.0.0.1/32 generic_key=ann header_match=ann query_match=ann")
	c.get("/ignored")
	c.get("/both")
	service.wantAsked(t, "api | generic_key=route | generic_key=host")
	c.get("/")
	service.wantAsked(t, "api | generic_key=host")
	c.get("/own")
	service.wantAsked(t, "own | generic_key=before hits:2/true")
	service.wantAsked(t, "own | generic_key=after hits:42/false")
	c.get("/placed")
	service.wantAsked(t, "api | zone=all")
	service.wantAsked(t, "api | zone=east")
}

func TestRateLimitsThatCouldNotApplyAreRefused(t *testing.T) {
	t.Parallel()
	const perRoute = "filters.http.ratelimit.v3.RateLimitPerRoute"
	config := gateway(listener{
		filters: []string{extension("limit", "filters.http.ratelimit.v3.RateLimit", "domain: api", limitServiceConfig)},
		virtualHosts: []string{mapping(`name: all, domains: ["*"]`, "typed_per_filter_config: {limit: "+typed(perRoute, "override_option: INCLUDE_POLICY")+"}",
			"routes: "+list(routeWith("/", "limit", typed(perRoute,
				"rate_limits: [{actions: [{metadata: {descriptor_key: a, source: CLUSTER_LOCALITY_ENTRY, metadata_key: {key: a, path: [{key: a}]}}}]}]"))))},
	}, cluster{}, cluster{name: "limits", protocol: h2})
	output, err := sendling(t, "--mode", "validate", "-c", writeFile(t, "envoy.yaml", config)).CombinedOutput()
	wantEqual(t, "it is refused", err != nil, true)
	wantContains(t, "the errors", string(output), "which has override_option: INCLUDE_POLICY", "set the rule's apply_on_stream_done")
}

func TestRateLimitServiceDecides(t *testing.T) {
	t.Parallel()
	const filterType, strict = "filters.http.ratelimit.v3.RateLimit", "failure_mode_deny: true, rate_limits: [{actions: [{remote_address: {}}]}]"
	service, up := startLimitService(t), startUpstream(t, nil)
	p := startProxy(t, bootstrap{
		listeners: []listener{
			{
				filters: []string{extension("limit", filterType, "domain: api, stat_prefix: edge", limitServiceConfig,
					"rate_limits: [{actions: [{remote_address: {}}]}, {actions: [{source_cluster: {}}]}, {actions: [{destination_cluster: {}}], x_ratelimit_option: 'OFF'}]",
					"enable_x_ratelimit_headers: DRAFT_VERSION_03, enable_retry_after_header: true, metadata_namespace: quota, status_on_error: {code: 502}",
					"response_headers_to_add: [{header: {key: x-why, value: limit}}]",
					"filter_enforced: {runtime_key: enforce, default_value: {numerator: 100}}",
					"failure_mode_deny_percent: {runtime_key: deny, default_value: {numerator: 0}}")},
				routes: []string{"{match: {prefix: /}, route: {cluster: up}, request_headers_to_add: [{header: {key: x-tier, value: '%DYNAMIC_METADATA(quota:tier)%'}}]}"},
			},
			{name: "strict", routes: calloutRoutes("shut", "slow"), filters: []string{
				calloutOff("shut", filterType, strict, "domain: api", limitServiceConfig, "rate_limited_status: {code: 503}",
					"disable_x_envoy_ratelimited_header: true, filter_enabled: {runtime_key: strict, default_value: {numerator: 100}}"),
				calloutOff("slow", filterType, strict, "domain: slow, timeout: 0s",
					"rate_limit_service: {grpc_service: {envoy_grpc: {cluster_name: limits}, timeout: 0.05s}}"),
			}},
			{name: "tcp", network: joinNonEmpty([]string{
				extension("limit", "filters.network.ratelimit.v3.RateLimit", "stat_prefix: tcp, domain: tcp, failure_mode_deny: true", limitServiceConfig,
					"descriptors: [{entries: [{key: from, value: '%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%'}]}]"),
				extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: tcp, cluster: up"),
			})},
		},
		clusters: []cluster{up.cluster(h1), service.cluster()},
	}.String())
	c := p.client(h1)
	connects := func() bool {
		raw := newClient(t, p.address("tcp"), h1, nil)
		_, err := raw.try(raw.request("GET", "/", nil))
		return err == nil
	}
	wantEqual(t, "connects within the limit", connects(), true)
	service.wantAsked(t, "tcp | from=127.0.0.1")
	strictly := newClient(t, p.address("strict"), h1, nil)
	strictly.get("/slow").want(t, 500, "")

	status := func(code rlsv3.RateLimitResponse_Code, name string, perUnit, left uint32) *rlsv3.RateLimitResponse_DescriptorStatus {
		return &rlsv3.RateLimitResponse_DescriptorStatus{
			Code: code, LimitRemaining: left, DurationUntilReset: durationpb.New(time.Duration(perUnit) * time.Second),
			CurrentLimit: &rlsv3.RateLimitResponse_RateLimit{Name: name, RequestsPerUnit: perUnit, Unit: rlsv3.RateLimitResponse_RateLimit_MINUTE},
		}
	}
	const ok, over = rlsv3.RateLimitResponse_OK, rlsv3.RateLimitResponse_OVER_LIMIT
	service.answer.Store(&rlsv3.RateLimitResponse{
		OverallCode: over, RawBody: []byte("{}"),
		Statuses:             []*rlsv3.RateLimitResponse_DescriptorStatus{status(ok, "", 50, 9), status(over, "per \"node\"", 20, 0), status(ok, "hidden", 5, 0)},
		ResponseHeadersToAdd: []*corev3.HeaderValue{{Key: "Content-Type", Value: "application/json"}, {Key: "x-split", Value: "a\r\nb: c"}},
		RequestHeadersToAdd:  []*corev3.HeaderValue{{Key: "x-quota", Value: "low"}},
		DynamicMetadata:      &structpb.Struct{Fields: map[string]*structpb.Value{"tier": structpb.NewStringValue("free")}},
	})
	refused := c.get("/")
	refused.want(t, 429, "{}")
	wantHeaders(t, refused.header, "content-type", "application/json", "x-envoy-ratelimited", "true", "x-why", "limit", "retry-after", "20", "x-split", "",
		"x-ratelimit-limit", `20, 50;w=60, 20;w=60;name="per \"node\""`, "x-ratelimit-remaining", "0", "x-ratelimit-reset", "20")
	wantEqual(t, "connects over the limit", connects(), false)
	refused = strictly.get("/shut")
	refused.want(t, 503, "{}")
	wantHeaders(t, refused.header, "x-envoy-ratelimited", "")
	p.modifyRuntime("enforce=0")
	c.get("/").want(t, 200, "ok")
	wantHeaders(t, up.last(t).Header, "x-quota", "low", "x-tier", "free")
	p.waitStat("cluster.up.ratelimit.edge.over_limit", 2)

	service.answer.Store(nil)
	c.get("/").want(t, 200, "ok")
	strictly.get("/shut").want(t, 500, "")
	p.modifyRuntime("deny=100&strict=0")
	strictly.get("/shut").want(t, 200, "ok")
	c.get("/").want(t, 502, "")
	wantEqual(t, "connects without an answer", connects(), false)
	p.waitStat("cluster.up.ratelimit.edge.error", 2)
	p.waitStat("cluster.up.ratelimit.edge.failure_mode_allowed", 1)
	p.waitStat("ratelimit.tcp.cx_closed", 2)
}
