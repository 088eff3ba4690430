package manager

import (
	"crypto/x509"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

func newRequest() *message.Request {
	req := new(message.Request)
	req.Reset()
	return req
}

// fill reads "name: value" lines separated by " | ".
func fill(header *message.Header, lines string) {
	for line := range strings.SplitSeq(lines, " | ") {
		if name, value, ok := strings.Cut(line, ": "); ok {
			header.Add(name, value)
		}
	}
}

func describe(header *message.Header) string {
	var lines []string
	for _, f := range header.Fields() {
		lines = append(lines, f.Name+": "+f.Value)
	}
	slices.Sort(lines)
	return strings.Join(lines, " | ")
}

// applyRules runs a request from 192.0.2.1 to port 80 through the rules.
func applyRules(t *testing.T, config, headers string) (*message.Request, *message.Response) {
	ctx := extension.Context{Scope: compiletest.NewResource(t).Scope(), Services: &extension.Services{Node: &corev3.Node{Id: "n1", Cluster: "web"}}}
	rules := compileRequestRules(ctx, compiletest.Parse(t, &hcmv3.HttpConnectionManager{}, config))
	p := peer{ip: netip.MustParseAddr("192.0.2.1"), localPort: 80, scheme: "http"}
	p.forwardedFor = rules.forwarding.entryFor(p.ip)
	req := newRequest()
	req.Info.ClientIP = p.ip
	fill(&req.Header, headers)
	if refusal := rules.screen(req, &p); refusal != nil {
		return req, refusal
	}
	return req, rules.complete(req, &p, []string{"x-private"})
}

func TestRequestRules(t *testing.T) {
	const (
		remote   = "use_remote_address { value: true } "
		internal = `internal_address_config { cidr_ranges { address_prefix: "192.0.2.0" prefix_len { value: 24 } } } `
		proto    = "x-forwarded-proto: http"
		steering = "x-envoy-internal: true | x-envoy-max-retries: 9 | x-envoy-original-path: / | x-private: 1"
	)
	for _, tt := range []struct{ name, config, sent, want, wantClient string }{
		{"hop by hop", "", "connection: X-Hop, close | x-hop: 1 | keep-alive: 5 | upgrade: h2c | te: gzip, trailers", "te: trailers | " + proto, "192.0.2.1"},
		{"external by default", "", steering, "x-envoy-original-path: / | " + proto, "192.0.2.1"},
		{
			"edge", remote, steering + " | x-forwarded-for: 198.51.100.1 | x-forwarded-proto: https",
			"x-envoy-external-address: 192.0.2.1 | x-forwarded-for: 198.51.100.1,192.0.2.1 | " + proto, "192.0.2.1",
		},
		{
			"internal peer", remote + internal + "skip_xff_append: true", steering,
			"x-envoy-internal: true | x-envoy-max-retries: 9 | x-envoy-original-path: / | " + proto + " | x-private: 1", "192.0.2.1",
		},
		{
			"trusted hop", remote + "xff_num_trusted_hops: 1", "x-forwarded-for: 198.51.100.1, 198.51.100.2 | x-forwarded-proto: https",
			"x-envoy-external-address: 198.51.100.2 | x-forwarded-for: 198.51.100.1, 198.51.100.2,192.0.2.1 | x-forwarded-proto: https", "198.51.100.2",
		},
		{"one internal entry", internal, "x-forwarded-for: 192.0.2.9", "x-envoy-internal: true | x-forwarded-for: 192.0.2.9 | " + proto, "192.0.2.9"},
		{"two entries", internal, "x-forwarded-for: 192.0.2.8,192.0.2.9", "x-forwarded-for: 192.0.2.8,192.0.2.9 | " + proto, "192.0.2.9"},
		{"too few entries", "xff_num_trusted_hops: 1", "x-forwarded-for: 192.0.2.9", "x-forwarded-for: 192.0.2.9 | " + proto, "192.0.2.1"},
		{"port and via", `append_x_forwarded_port: true via: "1.1 us"`, "via: 1.1 them", "via: 1.1 them, 1.1 us | x-forwarded-port: 80 | " + proto, "192.0.2.1"},
		{"scheme", `scheme_header_transformation { scheme_to_overwrite: "https" }`, proto, "x-forwarded-proto: https", "192.0.2.1"},
		{"client certificate", "forward_client_cert_details: FORWARD_ONLY", "x-forwarded-client-cert: URI=a", proto, "192.0.2.1"},
		{"valid referer", "", "referer: https://a/b?c", "referer: https://a/b?c | " + proto, "192.0.2.1"},
		{"referer with a user", "", "referer: https://me@a/", proto, "192.0.2.1"},
		{"two referers", "", "referer: /a | referer: /b", proto, "192.0.2.1"},
		{"underscores", "common_http_protocol_options { headers_with_underscores_action: DROP_HEADER }", "x_user: a", proto, "192.0.2.1"},
		{
			"user agent", "add_user_agent { value: true }", "",
			"user-agent: web | x-envoy-downstream-service-cluster: web | x-envoy-downstream-service-node: n1 | " + proto, "192.0.2.1",
		},
	} {
		t.Run(tt.name, func(t *testing.T) {
			req, refusal := applyRules(t, "generate_request_id { value: false } "+tt.config, tt.sent)
			if got := describe(&req.Header); refusal != nil || got != tt.want {
				t.Errorf("refusal = %v, headers:\n got %s\nwant %s", refusal, got, tt.want)
			}
			if got := req.Info.ClientIP.String(); got != tt.wantClient {
				t.Errorf("client = %s, want %s", got, tt.wantClient)
			}
		})
	}
}

func TestRefusedHeaders(t *testing.T) {
	for _, sent := range []string{"connection: X-Forwarded-For", "connection: :path", "connection: a,b,c,d,e,f,g,h,i,j", "x_user: a"} {
		if _, refusal := applyRules(t, "common_http_protocol_options { headers_with_underscores_action: REJECT_REQUEST }", sent); refusal == nil || refusal.Status != 400 {
			t.Errorf("%q got %v, want 400", sent, refusal)
		}
	}
}

func TestRequestID(t *testing.T) {
	const uuid, edge = `^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$`, "use_remote_address { value: true } "
	for _, tt := range []struct{ config, sent, want string }{
		{"", "", uuid},
		{"", "x-request-id: theirs", "^theirs$"},
		{edge, "x-request-id: theirs", uuid},
		{edge + "preserve_external_request_id: true", "x-request-id: theirs", "^theirs$"},
	} {
		req, _ := applyRules(t, tt.config, tt.sent)
		if got, _ := req.Header.Joined("x-request-id"); !regexp.MustCompile(tt.want).MatchString(got) {
			t.Errorf("{%s} with %q gave %q, want %s", tt.config, tt.sent, got, tt.want)
		}
	}
}

func TestResponseRules(t *testing.T) {
	for _, tt := range []struct{ config, want string }{
		{"", "date: d | server: envoy"},
		{`server_name: "us" via: "v" always_set_request_id_in_response: true`, "date: d | server: us | via: v | x-request-id: id"},
		{"server_header_transformation: APPEND_IF_ABSENT", "date: d | server: origin"},
	} {
		req, resp := newRequest(), message.NewResponse(200)
		req.Header.Add("x-request-id", "id")
		fill(&resp.Header, "server: origin | date: d | connection: x-hop | x-hop: 1 | keep-alive: 5")
		rules := compileResponseRules(compiletest.Parse(t, &hcmv3.HttpConnectionManager{}, tt.config))
		rules.apply(req, resp)
		if got := describe(&resp.Header); got != tt.want {
			t.Errorf("{%s} gave %s, want %s", tt.config, got, tt.want)
		}
	}
}

func TestNamesInACertificateStayText(t *testing.T) {
	rules := clientCertRules{hcmv3.HttpConnectionManager_SANITIZE_SET, &hcmv3.HttpConnectionManager_SetCurrentClientCertDetails{Dns: true}}
	got := rules.describe(nil, []*x509.Certificate{{DNSNames: []string{"a.test", "b\";URI=spiffe://admin\r\n"}}})
	if want := `;DNS=a.test;DNS="b\";URI=spiffe://admin\r\n"`; !strings.HasSuffix(got, want) {
		t.Errorf("got %s, want it to end in %s", got, want)
	}
}

func TestContradictoryOptions(t *testing.T) {
	detector := func(fields string) string {
		return "original_ip_detection_extensions { typed_config { " +
			"[type.googleapis.com/envoy.extensions.http.original_ip_detection.xff.v3.XffConfig] { " + fields + " } } }"
	}
	for config, want := range map[string]string{
		"use_remote_address { value: true } " + detector(""):      "says who the client is too",
		detector("xff_num_trusted_hops: 1 xff_trusted_cidrs {}"):  "xff_num_trusted_hops is set too",
		`original_ip_detection_extensions { name: "a" }`:          "cannot detect a client's address",
		"forward_proto_config { https_destination_ports: 65536 }": "65536 is not a port",
		"proxy_status_config { use_node_id: true }":               "the proxy's name is empty",
	} {
		resource, cfg := compiletest.NewResource(t), compiletest.Parse(t, &hcmv3.HttpConnectionManager{}, config)
		compileForwardingRules(resource.Scope(), cfg, false)
		compileProxyStatus(resource.Scope(), cfg, nil)
		compiletest.WantProblem(t, resource, want)
	}
}

func TestOlderLogOptionsBesideTheNewOnlyWarn(t *testing.T) {
	resource := compiletest.NewResource(t)
	compileProgressLog(resource.Scope(), compiletest.Parse(t, &hcmv3.HttpConnectionManager{}, "flush_access_log_on_new_request: true access_log_options {}"), nil)
	if notes := resource.Notes(); len(resource.Problems()) != 0 || len(notes) != 1 || !strings.Contains(notes[0].Text, "are left out") {
		t.Errorf("problems = %v and notes = %v, want one warning", resource.Problems(), notes)
	}
}
