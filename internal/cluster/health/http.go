package health

import (
	"bytes"
	"cmp"
	"math"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/transport"
)

const (
	degradedHeader      = "x-envoy-degraded"
	immediateFailHeader = "x-envoy-immediate-health-check-fail"
	serviceNameHeader   = "x-envoy-upstream-healthchecked-cluster"

	defaultResponseBuffer = 1024
)

func (c *Checker) compileHTTP(s compile.Scope, cfg *corev3.HealthCheck_HttpHealthCheck, tls transport.Target) *exchange {
	e := &exchange{
		cluster:    &c.cluster,
		tls:        tls,
		http2:      cfg.GetCodecClientType() == typev3.CodecClientType_HTTP2,
		http3:      cfg.GetCodecClientType() == typev3.CodecClientType_HTTP3,
		followALPN: cfg.GetUseAlpnProtocol(),
		method:     cmp.Or(cfg.GetMethod(), corev3.RequestMethod_GET).String(),
		authority:  c.compileAuthority(s.Field("host"), cfg.GetHost()),
		path:       cfg.GetPath(),
		body:       compilePayload(s.Field("send"), cfg.GetSend()),
		judge:      compileExpectation(s, cfg, c.stats.verifyCluster).judge,
	}
	e.edits.Remove(s.Field("request_headers_to_remove"), cfg.GetRequestHeadersToRemove(), headerAdvice())
	e.edits.Add(s.Field("request_headers_to_add"), cfg.GetRequestHeadersToAdd(), headerAdvice())
	e.header.Add("user-agent", userAgent)
	if strings.ContainsFunc(e.path, func(r rune) bool { return r <= ' ' || r == 0x7f }) {
		s.Field("path").Fail("the path has a space or a control character", "percent-encode it, as in %20")
	} else if !strings.HasPrefix(e.path, "/") {
		s.Field("path").Warn("the path does not start with a slash, so most servers will refuse the check")
	}
	if cfg.GetSend() != nil && !slices.Contains([]string{"POST", "PUT", "PATCH", "OPTIONS"}, e.method) {
		s.Field("send").Failf("set method to POST, PUT, PATCH or OPTIONS, or remove send", "a %s request has no body", e.method)
	}
	if e.http3 && (!c.cluster.HTTP3 || e.followALPN || tls.OverrideALPN) {
		s.Field("codec_client_type").Fail("HTTP/3 checks need a cluster that speaks HTTP/3, and offer no other protocol",
			"give the cluster http3_protocol_options, and remove use_alpn_protocol and tls_options")
	}
	if e.followALPN && c.cluster.Scheme != "https" {
		s.Field("use_alpn_protocol").Fail("the protocol is chosen by ALPN, which needs TLS", "add a TLS transport_socket, or set codec_client_type instead")
	}
	return e
}

// compileAuthority returns "" if there is only the cluster's name, and that cannot be a host.
// Control planes write names such as "httproute/default/api/rule/0".
func (c *Checker) compileAuthority(s compile.Scope, configured string) string {
	checkAuthority(s, configured)
	if configured == "" && httpguts.ValidHostHeader(c.cluster.Name) {
		return c.cluster.Name
	}
	return configured
}

func checkAuthority(s compile.Scope, authority string) {
	if !httpguts.ValidHostHeader(authority) {
		s.Failf("write a host name here", "%q cannot be the host of a request", authority)
	}
}

// expectation is what the response to an HTTP check must be like.
type expectation struct {
	expected, retriable statusRanges
	receive             [][]byte
	// searched is how much of the body is searched for receive.
	searched uint64
	// serviceName is nil if any will do.
	serviceName   matcher.String
	namesVerified *stats.Counter
}

func compileExpectation(s compile.Scope, cfg *corev3.HealthCheck_HttpHealthCheck, namesVerified *stats.Counter) *expectation {
	e := &expectation{
		expected:      compileStatuses(s.Field("expected_statuses"), cfg.GetExpectedStatuses()),
		retriable:     compileStatuses(s.Field("retriable_statuses"), cfg.GetRetriableStatuses()),
		receive:       compilePayloads(s.Field("receive"), cfg.GetReceive()),
		searched:      defaultResponseBuffer,
		namesVerified: namesVerified,
	}
	if len(e.expected) == 0 {
		e.expected = statusRanges{{Start: 200, End: 201}}
	}
	if size := cfg.GetResponseBufferSize(); size != nil {
		e.searched = cmp.Or(size.GetValue(), math.MaxUint64)
	}
	if wanted := len(bytes.Join(e.receive, nil)); uint64(wanted) > e.searched {
		s.Field("receive").Failf("raise response_buffer_size, or set it to 0 to search the whole body",
			"%d bytes are expected, but only the first %d of a body are searched", wanted, e.searched)
	}
	if name := cfg.GetServiceNameMatcher(); name != nil {
		e.serviceName = matcher.CompileString(s.Field("service_name_matcher"), name)
	}
	return e
}

func (e *expectation) judge(resp *message.Response) (result, error) {
	wanted := search{missing: e.receive}
	if err := consume(resp.Body, e.searched, wanted.feed); err != nil {
		return result{}, err
	}
	var r result
	switch {
	case !wanted.done():
		r = refusal("the body, with status %d, lacks the expected bytes", resp.Status)
	case !e.expected.contain(resp.Status):
		r = refusal("status %d", resp.Status)
		if e.retriable.contain(resp.Status) {
			r.verdict = retriable
		}
	default:
		return e.judgeService(resp), nil
	}
	r.exclude, r.status = resp.Header.Has(immediateFailHeader), uint32(resp.Status)
	return r, nil
}

func (e *expectation) judgeService(resp *message.Response) result {
	if e.serviceName != nil {
		e.namesVerified.Inc()
		if !e.serviceName(resp.Header.Get(serviceNameHeader)) {
			return refusal("%s does not match service_name_matcher", serviceNameHeader)
		}
	}
	return result{verdict: passed, degraded: resp.Header.Has(degradedHeader)}
}

// statusRanges are half-open.
type statusRanges []*typev3.Int64Range

func compileStatuses(s compile.Scope, ranges []*typev3.Int64Range) statusRanges {
	for i, r := range ranges {
		if r.GetStart() < 100 || r.GetStart() >= r.GetEnd() || r.GetEnd() > 600 {
			s.Index(i).Failf("write a start from 100 and a greater end up to 600; the end is left out, so 200 alone is {start: 200, end: 201}",
				"%d to %d is not a range of statuses", r.GetStart(), r.GetEnd())
		}
	}
	return ranges
}

func (ranges statusRanges) contain(status int) bool {
	return slices.ContainsFunc(ranges, func(r *typev3.Int64Range) bool {
		return int64(status) >= r.GetStart() && int64(status) < r.GetEnd()
	})
}
