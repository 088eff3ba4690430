package manager

import (
	"cmp"
	"strconv"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// proxyStatus writes the Proxy-Status header of RFC 9209.
type proxyStatus struct {
	name                      string
	details, flags, setStatus bool
}

// compileProxyStatus returns nil if the header is not wanted.
func compileProxyStatus(s compile.Scope, manager *hcmv3.HttpConnectionManager, node *corev3.Node) *proxyStatus {
	cfg := manager.GetProxyStatusConfig()
	if cfg == nil {
		return nil
	}
	name := cmp.Or(cfg.GetLiteralProxyName(), manager.GetServerName(), "envoy")
	if cfg.GetUseNodeId() {
		name = node.GetId()
	}
	if name == "" || !httpguts.ValidHeaderFieldValue(name) {
		s.Field("proxy_status_config").Fail("the proxy's name is empty or has a control character", "set literal_proxy_name, or node.id for use_node_id")
	}
	return &proxyStatus{name: name, details: !cfg.GetRemoveDetails(), flags: !cfg.GetRemoveResponseFlags(), setStatus: cfg.GetSetRecommendedResponseCode()}
}

func (p *proxyStatus) apply(req *message.Request, resp *message.Response) {
	info := req.Info
	kind, recommended := proxyError(info.Flags)
	if kind == "" {
		return
	}
	member := p.name + "; error=" + kind
	if details := info.Details; p.details && details != "" {
		if p.flags {
			details += "; " + info.Flags.String()
		}
		member += "; details=" + strconv.QuoteToASCII(details)
	}
	appendToList(&resp.Header, "proxy-status", ", ", member)
	// The status of these two is part of their protocol.
	if p.setStatus && recommended != 0 && !req.AcceptsTunnel(resp.Status) && !isGRPCReply(resp) {
		resp.Status = recommended
	}
}

// proxyError returns the type of error that flags stand for, if any, and the status that the RFC recommends, or 0.
func proxyError(flags message.Flags) (kind string, status int) {
	has := func(some message.Flags) bool { return flags&some != 0 }
	switch {
	case has(message.FailedLocalHealthCheck | message.NoHealthyUpstream):
		return "destination_unavailable", 503
	case has(message.UpstreamRequestTimeout):
		return "http_response_timeout", 504
	case has(message.DurationTimeout | message.LocalReset):
		return "connection_timeout", 504
	case has(message.UpstreamConnectionFailure | message.UnauthorizedExternalService):
		return "connection_refused", 502
	case has(message.UpstreamRemoteReset | message.UpstreamConnectionTermination | message.DownstreamConnectionTermination | message.DownstreamRemoteReset):
		return "connection_terminated", 502
	case has(message.Overloaded | message.DropOverload | message.UpstreamOverflow | message.RateLimited | message.RateLimitServiceError):
		return "connection_limit_reached", 503
	case has(message.FaultInjected | message.InvalidEnvoyRequestHeaders | message.DownstreamProtocolError):
		return "http_request_error", 0
	case has(message.NoRouteFound):
		return "destination_not_found", 500
	case has(message.UpstreamRetryLimitExceeded | message.NoClusterFound):
		return "destination_unavailable", 503
	case has(message.StreamIdleTimeout | message.UpstreamMaxStreamDuration):
		return "http_response_timeout", 504
	case has(message.NoFilterConfigFound):
		return "proxy_configuration_error", 500
	case has(message.UpstreamProtocolError):
		return "http_protocol_error", 502
	case has(message.DNSResolutionFailed):
		return "dns_error", 502
	}
	return "", 0
}
