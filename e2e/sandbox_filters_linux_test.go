package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	authv3 "github.com/envoyproxy/go-control-plane/envoy/service/auth/v3"
	statuspb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
)

func TestSandboxCORS(t *testing.T) {
	t.Parallel()
	const allowed = "access-control-allow-origin"
	front := startSandbox(t, "cors/frontend/envoy.yaml", sandboxPlaces{"frontend-service:8080": sandboxService(t, "page", nil).address()}, 10000)
	front.clientOf(10000).get("/").want(t, 200, "page")
	back := startSandbox(t, "cors/backend/envoy.yaml", sandboxPlaces{"backend-service:8080": sandboxService(t, "data", nil).address()}, 10000, 8001)
	for _, step := range []struct {
		path, origin string
		shared       bool
	}{
		{"/cors/disabled", "http://example.com", false}, {"/cors/open", "http://example.com", true},
		{"/cors/restricted", "http://example.com", false}, {"/cors/restricted", "http://foo.envoyproxy.io", true},
	} {
		got := back.clientOf(10000).get(step.path, "origin", step.origin)
		got.want(t, 200, "data")
		wantEqual(t, step.path+" is shared with "+step.origin, got.header.Get(allowed) == step.origin, step.shared)
	}
	back.waitStat("http.ingress_http.cors.origin_valid", 2)
}

func TestSandboxCSRF(t *testing.T) {
	t.Parallel()
	places := sandboxPlaces{"service:8080": sandboxService(t, "done", nil).address()}
	startSandbox(t, "csrf/crosssite/envoy.yaml", places, 10000).clientOf(10000).get("/").want(t, 200, "done")
	p := startSandbox(t, "csrf/samesite/envoy.yaml", places, 10000, 8001)
	c := p.clientOf(10000)
	for _, policy := range []string{"disabled", "shadow", "additional_origin"} {
		got := c.postText("/csrf/"+policy, "", "origin", "http://example.com")
		got.want(t, 200, "done")
		wantHeaders(t, got.header, "access-control-allow-origin", "http://example.com")
	}
	c.postText("/csrf/enabled", "", "origin", "http://example.com").want(t, 403, "Invalid origin")
	c.postText("/csrf/enabled", "", "origin", c.base).want(t, 200, "done")
	p.waitStat("http.ingress_http.csrf.request_invalid", 2)
}

type sandboxAuthorizer struct {
	authv3.UnimplementedAuthorizationServer
}

func (sandboxAuthorizer) Check(_ context.Context, req *authv3.CheckRequest) (*authv3.CheckResponse, error) {
	if req.GetAttributes().GetRequest().GetHttp().GetHeaders()["authorization"] != "Bearer token1" {
		return &authv3.CheckResponse{Status: &statuspb.Status{Code: int32(codes.PermissionDenied)}}, nil
	}
	user := []*corev3.HeaderValueOption{{Header: &corev3.HeaderValue{Key: "x-current-user", Value: "user1"}}}
	return &authv3.CheckResponse{
		Status: &statuspb.Status{}, HttpResponse: &authv3.CheckResponse_OkResponse{OkResponse: &authv3.OkHttpResponse{Headers: user}},
	}, nil
}

func TestSandboxExtAuthz(t *testing.T) {
	t.Parallel()
	l, server := must(net.Listen("tcp4", "127.0.0.1:0"))(t), grpc.NewServer()
	authv3.RegisterAuthorizationServer(server, sandboxAuthorizer{})
	serveGRPC(server, l)
	t.Cleanup(server.Stop)
	web := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if w.Header().Set("x-current-user", "user1"); r.Header.Get("authorization") != "Bearer token1" {
			w.WriteHeader(http.StatusForbidden)
		}
	})
	service := startUpstream(t, func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.Header.Get("x-current-user")) })
	places := sandboxPlaces{
		"upstream-service:8080": service.address(), "ext_authz-http-service:9002": web.address(),
		"ext_authz-grpc-service:9001": l.Addr().String(), "ext_authz-opa-service:9002": l.Addr().String(),
	}
	for _, file := range []string{"grpc-service/v3.yaml", "http-service.yaml", "opa-service/v3.yaml"} {
		c := startSandbox(t, "ext_authz/config/"+file, places, 8000).clientOf(8000)
		// The files give the server 250 ms, which a busy machine can miss.
		eventually(t, file+" admits the user", func() bool { return c.get("/service", "authorization", "Bearer token1").body == "user1" })
		c.get("/service").want(t, 403, "")
	}
}

func TestSandboxFaultInjection(t *testing.T) {
	t.Parallel()
	root := t.TempDir()
	current := filepath.Join(root, "current")
	publish := func(version string, files map[string]string) {
		must(0, os.MkdirAll(filepath.Join(root, version, "envoy"), 0o700))(t)
		for name, value := range files {
			path := filepath.Join(root, version, "envoy/fault/http", name)
			must(0, errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(value+"\n"), 0o600)))(t)
		}
		must(0, errors.Join(os.Symlink(filepath.Join(root, version), current+".new"), os.Rename(current+".new", current)))(t)
	}
	publish("v0", nil)
	p := startSandbox(t, "fault-injection/envoy.yaml", sandboxPlaces{"backend:80": sandboxService(t, "fine", nil).address(), "/srv/runtime/current": current}, 9211)
	c := p.clientOf(9211)
	c.get("/").want(t, 200, "fine")
	publish("v1", map[string]string{"abort/abort_percent": "100", "abort/http_status": "503"})
	eventually(t, "requests are aborted", func() bool { return c.get("/").status == 503 })
	publish("v2", map[string]string{"delay/fixed_delay_percent": "100", "delay/fixed_duration_ms": "1"})
	eventually(t, "requests are served", func() bool { return c.get("/").status == 200 })
	c.get("/").want(t, 200, "fine")
	p.stdout.waitLine(t, `HTTP/1.1" 503 FI `)
	p.stdout.waitLine(t, `HTTP/1.1" 200 DI `)
}

func TestSandboxGRPCBridge(t *testing.T) {
	t.Parallel()
	server := startSandbox(t, "grpc-bridge/server/envoy-proxy.yaml", sandboxPlaces{"grpc-server:8081": startHealthServer(t).endpoints[0]}, 8811)
	c := startSandbox(t, "grpc-bridge/client/envoy-proxy.yaml", sandboxPlaces{"grpc-server-proxy:8811": server.at(8811)}, 9911).clientOf(9911)
	c.postText(healthCheckPath, grpcFramed(0, healthOfKnown), "Host", "grpc", "content-type", "application/grpc").want(t, 200, grpcFramed(0, healthServing))
}

func TestSandboxGzip(t *testing.T) {
	t.Parallel()
	const size = 10 << 20
	var self atomic.Pointer[proxy]
	service := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/upload" {
			n, _ := io.Copy(io.Discard, r.Body)
			_, _ = fmt.Fprint(w, n)
			return
		}
		w.Header().Set("content-type", map[string]string{"/file.json": "application/json", "/file.txt": "text/plain"}[r.URL.Path])
		_, _ = w.Write(make([]byte, size))
	})
	p := startSandbox(t, "gzip/envoy.yaml", sandboxPlaces{"service:8080": service.address(), "127.0.0.1:9901": sandboxAdminRelay(t, &self).address()}, 10000, 9902, 9901)
	self.Store(p.proxy)
	c := p.clientOf(10000)
	file := c.get("/file.json", "accept-encoding", "gzip")
	wantHeaders(t, file.header, "content-encoding", "gzip")
	wantHeaders(t, c.get("/file.txt", "accept-encoding", "gzip").header, "content-encoding", "")
	c.postText("/upload", file.body, "content-encoding", "gzip").want(t, 200, strconv.Itoa(size))
	page := p.clientOf(9902).get("/stats/prometheus", "accept-encoding", "gzip")
	wantContains(t, "the page", string(must(io.ReadAll(uncompressed(t, "gzip", strings.NewReader(page.body))))(t)), "envoy_http_downstream_rq_total")
}

func TestSandboxLocalRateLimit(t *testing.T) {
	t.Parallel()
	var self atomic.Pointer[proxy]
	places := sandboxPlaces{"service:80": sandboxService(t, "page", nil).address(), "127.0.0.1:9901": sandboxAdminRelay(t, &self).address()}
	p := startSandbox(t, "local_ratelimit/envoy.yaml", places, 10000, 9902, 9901)
	self.Store(p.proxy)
	for port, path := range map[int]string{10000: "/", 9902: "/stats/prometheus"} {
		c := p.clientOf(port)
		got := c.wantStatuses(path, nil, 200, 200)
		eventually(t, "the limit is reached", func() bool {
			got = c.get(path)
			return got.status != 200
		})
		got.want(t, 429, "local_rate_limited")
		wantHeaders(t, got.header, "x-local-rate-limit", "true")
	}
	c := p.clientOf(10000)
	eventually(t, "a token has come", func() bool { return c.get("/").status == 200 })
}

func TestSandboxRBAC(t *testing.T) {
	t.Parallel()
	p := startSandbox(t, "rbac/envoy.yaml", sandboxPlaces{"backend:8080": sandboxService(t, "image", nil).address()}, 10000, 10001)
	p.clientOf(10000).get("/").want(t, 403, "RBAC: access denied")
	p.clientOf(10000).get("/", "referer", "https://www.envoyproxy.io/docs/envoy").want(t, 200, "image")
	p.waitStat("http.ingress_http.rbac.denied", 1)
}
