package e2e

import (
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync"
	"testing"

	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/accesslog/v3"
	alsv3 "github.com/envoyproxy/go-control-plane/envoy/service/accesslog/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// logServer is grpc-go serving the access log service.
type logServer struct {
	t        *testing.T
	address  string
	mu       sync.Mutex
	messages []*alsv3.StreamAccessLogsMessage
}

func startLogServer(t *testing.T) *logServer {
	s := &logServer{t: t, address: socketPath(t)}
	server := grpc.NewServer()
	alsv3.RegisterAccessLogServiceServer(server, s)
	serveGRPC(server, must(net.Listen("unix", s.address))(t))
	t.Cleanup(server.Stop)
	return s
}

func (s *logServer) StreamAccessLogs(stream alsv3.AccessLogService_StreamAccessLogsServer) error {
	for {
		msg, err := stream.Recv()
		if err != nil {
			return stream.SendAndClose(&alsv3.StreamAccessLogsResponse{})
		}
		s.mu.Lock()
		s.messages = append(s.messages, msg)
		s.mu.Unlock()
	}
}

func (s *logServer) cluster() cluster {
	return cluster{name: "als", endpoints: []string{s.address}, protocol: h2}
}

func (s *logServer) wait(n int) (messages []*alsv3.StreamAccessLogsMessage) {
	s.t.Helper()
	eventually(s.t, fmt.Sprint("the log server has ", n, " messages"), func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		messages = slices.Clone(s.messages)
		return len(messages) >= n
	})
	for _, msg := range messages {
		wantNoSecret(s.t, "an access log message", msg.String())
		for _, entry := range msg.GetHttpLogs().GetLogEntry() {
			// The rules demand a sample rate, which Envoy does not send either.
			entry.GetCommonProperties().SampleRate = 1
			if err := entry.ValidateAll(); err != nil {
				s.t.Error(err)
			}
		}
	}
	return messages
}

const (
	logViaCluster = "grpc_service: {envoy_grpc: {cluster_name: als}}"
	logAtOnce     = "buffer_size_bytes: 0"
)

func grpcLog(kind, common string, fields ...string) string {
	fields = append(fields, "common_config: "+mapping("log_name: edge", common))
	return "access_log: " + list(extension("als", "access_loggers.grpc.v3."+kind+"GrpcAccessLogConfig", fields...))
}

func TestGRPCAccessLogCarriesNoCredential(t *testing.T) {
	t.Parallel()
	server := startLogServer(t)
	up := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Served-By", "up")
		_, _ = fmt.Fprint(w, "hello")
	})
	p := startProxy(t, bootstrap{
		listeners: []listener{{
			filters: []string{injector("{name: token}")},
			manager: grpcLog("Http", logViaCluster+", "+logAtOnce,
				"additional_request_headers_to_log: [Authorization, proxy-authorization, x-tenant]",
				"additional_response_headers_to_log: [x-served-by]"),
		}},
		clusters: []cluster{up.cluster(h1), server.cluster()},
		secrets:  []string{staticToken("token", inline(newSecret()))},
	}.String())
	c := p.client(h1)
	c.get("/a?access_token="+newSecret(), "X-Tenant", "acme", "Proxy-Authorization", newSecret()).want(t, 200, "hello")
	server.wait(1)
	c.get("/b").want(t, 200, "hello")

	messages := server.wait(2)
	if id := messages[0].GetIdentifier(); id.GetLogName() != "edge" || id.GetNode().GetId() != "test" || messages[1].GetIdentifier() != nil {
		t.Errorf("identifiers = %v and %v, want one on the first message alone", id, messages[1].GetIdentifier())
	}
	entry := messages[0].GetHttpLogs().GetLogEntry()[0]
	request, response, common := entry.GetRequest(), entry.GetResponse(), entry.GetCommonProperties()
	upstream := common.GetUpstreamRemoteAddress().GetSocketAddress()
	got := fmt.Sprintf("%v %v %s %s %s %d %d %v %s %s:%d", entry.GetProtocolVersion(), request.GetRequestMethod(), request.GetPath(),
		request.GetRequestHeaders()["authorization"], request.GetRequestHeaders()["x-tenant"],
		response.GetResponseCode().GetValue(), response.GetResponseBodyBytes(), response.GetResponseHeaders(),
		common.GetUpstreamCluster(), upstream.GetAddress(), upstream.GetPortValue())
	if want := "HTTP11 GET /a?access_token=[redacted] [redacted] acme 200 5 map[x-served-by:up] up " + up.address(); got != want {
		t.Errorf("entry = %s, want %s", got, want)
	}
	p.waitStat("access_logs.grpc_access_log.logs_written", 2)
}

func TestGRPCAccessLogWaitsForItsCluster(t *testing.T) {
	t.Parallel()
	server, plane := startLogServer(t), startControlPlane(t)
	in := listener{routes: []string{routeSaying("ok")}, manager: grpcLog("Http", logViaCluster+", "+logAtOnce)}.resource()
	plane.set("1", in)
	p := startProxy(t, plane.bootstrap(modeADS).String())
	p.client(h1).get("/early").want(t, 200, "ok")

	plane.set("2", in, server.cluster().resource())
	if path := server.wait(1)[0].GetHttpLogs().GetLogEntry()[0].GetRequest().GetPath(); path != "/early" {
		t.Errorf("path = %q, want /early", path)
	}
}

func TestTCPAccessLogOverGoogleGRPCIsFlushedAtExit(t *testing.T) {
	t.Parallel()
	server := startLogServer(t)
	service := fmt.Sprintf(`grpc_service: {google_grpc: {target_uri: "unix://%s", stat_prefix: als}}`, server.address)
	relay := extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: tcp", "cluster: up",
		grpcLog("Tcp", service+", buffer_flush_interval: 3600s"))
	p := startProxy(t, gateway(listener{network: relay}, startUpstream(t, nil).cluster(h1)))
	const request = "GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
	conn := dialRaw(t, p.address("in"))
	conn.send(request).reply().want(t, 200, "ok")
	_ = conn.Close()
	p.stopAndInspect()

	entry := server.wait(1)[0].GetTcpLogs().GetLogEntry()[0]
	if entry.GetConnectionProperties().GetReceivedBytes() != uint64(len(request)) ||
		entry.GetCommonProperties().GetAccessLogType() != datav3.AccessLogType_TcpConnectionEnd {
		t.Errorf("entry = %v", entry)
	}
}

func TestGRPCAccessLogCarriesTagsAndFilterState(t *testing.T) {
	t.Parallel()
	server := startLogServer(t)
	state := func(key, text string) string {
		return "{object_key: " + key + ", factory_key: envoy.string, format_string: {text_format_source: " + inline(text) + "}}"
	}
	p := startProxy(t, gateway(listener{
		routes: []string{"{match: {prefix: /}, direct_response: {status: 200}}"},
		filters: []string{extension("state", "filters.http.set_filter_state.v3.Config",
			"on_request_headers: "+list(state("tenant", "%REQ(x-tenant)%"), state("token", "%REQ(authorization)%")))},
		manager: grpcLog("Http", logViaCluster+", "+logAtOnce+
			", filter_state_objects_to_log: [tenant, token, absent], custom_tags: [{tag: who, request_header: {name: x-tenant}}]"),
	}, server.cluster()))
	p.client(h1).get("/", "x-tenant", "acme", "authorization", newSecret())

	common := server.wait(1)[0].GetHttpLogs().GetLogEntry()[0].GetCommonProperties()
	wantEqual(t, "the tags", fmt.Sprint(common.GetCustomTags()), "map[who:acme]")
	states := make(map[string]string)
	for key, packed := range common.GetFilterStateObjects() {
		states[key] = must(packed.UnmarshalNew())(t).(*wrapperspb.StringValue).GetValue()
	}
	wantEqual(t, "the filter state", fmt.Sprint(states), "map[tenant:acme token:[redacted]]")
}
