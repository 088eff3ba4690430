package e2e

import (
	"context"
	"io"
	"net/http"
	"testing"

	authv3 "github.com/envoyproxy/go-control-plane/envoy/service/auth/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func TestCalloutsJoinTheTraceAndKeepTheirOwnCredential(t *testing.T) {
	t.Parallel()
	u, web, a, proc, collector := startUpstream(t, nil), startUpstream(t, nil), startAuthz(t), startProc(t), startTracingCollector(t)
	const uri = "{uri: web.test, cluster: plain, timeout: 60s}"
	l := tracingListener("in", "provider: "+tracingProvider("OpenTelemetry", tracingOverGRPC))
	l.routes = calloutRoutes("authz", "proc", "authzweb", "procweb")
	l.filters = []string{
		calloutOff("authz", authzType, "grpc_service: {envoy_grpc: {cluster_name: authz}, timeout: 60s, retry_policy: {retry_on: unavailable}}"),
		procFilter("proc"),
		calloutOff("authzweb", authzType, "http_service: {server_uri: "+uri+"}"),
		calloutOff("procweb", procType, procPatient, "failure_mode_allow: true", "http_service: {http_service: {http_uri: "+uri+"}}"),
	}
	keyed := a.cluster("authz")
	keyed.filters = []string{injector("{name: token}")}
	p := startProxy(t, bootstrap{
		listeners: []listener{l},
		clusters:  append(collector.clusters, u.cluster(h1), keyed, proc.cluster("proc"), cluster{name: "plain", endpoints: []string{web.address()}}),
		secrets:   []string{staticToken("token", inline(newSecret()))},
	}.String())
	c := p.client(h1)
	get := func(path string) {
		c.get(path, "Traceparent", "00-"+tracingID+"-"+tracingCaller+"-01").want(t, 200, "ok")
	}

	get("/authz")
	wantContains(t, "ext_authz's call", a.seenMetadata("traceparent"), tracingID)
	s := proc.during(t, procAnswers(), func() { get("/proc") })
	wantEqual(t, "ext_proc's stream has the trace", len(s.metadata["traceparent"]), 1)
	for i, path := range []string{"/authzweb", "/procweb"} {
		get(path)
		wantContains(t, "the call for "+path, web.seen()[i].Header.Get("Traceparent"), tracingID)
	}

	a.do(func(context.Context) (*authv3.CheckResponse, error) {
		return nil, status.Error(codes.Unauthenticated, "I do not know "+a.seenMetadata("authorization"))
	})
	c.get("/authz").want(t, 403, "")
	p.waitLog("I do not know [redacted]")
}

func TestAHeldResponseThatFailsIsAnswered(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = io.WriteString(w, "the start")
		_ = http.NewResponseController(w).Flush()
		if r.Header.Get("X-Stall") != "" {
			<-r.Context().Done()
		}
		panic(http.ErrAbortHandler)
	})
	p := startProxy(t, gateway(listener{
		filters: []string{
			extension("web", "filters.http.grpc_web.v3.GrpcWeb"),
			calloutOff("bridge", "filters.http.grpc_http1_bridge.v3.Config"),
			procFilter("proc", "processing_mode: {request_header_mode: SKIP, response_header_mode: SKIP, response_body_mode: BUFFERED}"),
		},
		routes:  append(calloutRoutes("bridge", "proc"), otherRoutes),
		manager: "use_remote_address: true, internal_address_config: {cidr_ranges: [{address_prefix: 127.0.0.0, prefix_len: 8}]}, " + calloutLog("%REQ(:path)% %RESPONSE_CODE_DETAILS%"),
	}, u.cluster(h1), cluster{name: "proc", protocol: h2}))
	c := p.client(h1)
	for path, contentType := range map[string]string{"/proc": "text/plain", "/bridge": "application/grpc", "/web": "application/grpc-web"} {
		cut := c.postText(path, "", "Content-Type", contentType)
		p.stdout.waitLine(t, path+" upstream_reset_after_response_started{connection_termination}")
		stalled := c.postText(path, "", "Content-Type", contentType, "X-Stall", "1", "X-Envoy-Upstream-Rq-Timeout-Ms", "200")
		p.stdout.waitLine(t, path+" response_timeout")
		if path == "/proc" {
			wantEqual(t, "statuses", [2]int{cut.status, stalled.status}, [2]int{503, 504})
		} else {
			wantHeaders(t, cut.header, "grpc-status", "14")
			wantHeaders(t, stalled.header, "grpc-message", "upstream request timeout")
		}
	}
}
