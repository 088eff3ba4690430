package manager

import (
	"math"
	"net"
	"net/netip"
	"strconv"
	"strings"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/message"
)

// forwardingRules say who the client is taken to be, and what x-forwarded-* tells the upstream.
type forwardingRules struct {
	useRemoteAddress bool
	trustedHops      int
	appendFor        bool
	appendPort       bool
	fixedScheme      string
	// upstreamScheme leaves the scheme to the cluster.
	upstreamScheme bool
	// schemes are those of the ports that clients asked for before a proxy in front took their TLS off.
	schemes map[uint16]string
	// detectors, if any, find the client in place of useRemoteAddress and trustedHops.
	detectors []detector
	// ownAddress stands for a loopback client in x-forwarded-for.
	ownAddress string

	internalRanges      []netip.Prefix
	internalUnixSockets bool
}

func compileForwardingRules(s compile.Scope, cfg *hcmv3.HttpConnectionManager, localIPv6 bool) forwardingRules {
	r := forwardingRules{
		useRemoteAddress:    cfg.GetUseRemoteAddress().GetValue(),
		trustedHops:         int(cfg.GetXffNumTrustedHops()),
		appendPort:          cfg.GetAppendXForwardedPort(),
		fixedScheme:         cfg.GetSchemeHeaderTransformation().GetSchemeToOverwrite(),
		internalRanges:      compile.Prefixes(s.Field("internal_address_config").Field("cidr_ranges"), cfg.GetInternalAddressConfig().GetCidrRanges()),
		internalUnixSockets: cfg.GetInternalAddressConfig().GetUnixSockets(),
	}
	r.upstreamScheme = r.fixedScheme == "" && cfg.GetSchemeHeaderTransformation().GetMatchUpstream()
	r.schemes = compileSchemes(s.Field("forward_proto_config"), cfg.GetForwardProtoConfig())
	r.detectors = compileDetectors(s, cfg)
	if r.appendFor = r.useRemoteAddress && !cfg.GetSkipXffAppend(); r.appendFor || r.detectors != nil {
		r.ownAddress = interfaceAddress(localIPv6)
	}
	return r
}

func compileSchemes(s compile.Scope, cfg *hcmv3.ForwardProtoConfig) map[uint16]string {
	if cfg == nil {
		return nil
	}
	schemes := make(map[uint16]string)
	add := func(scheme string, ports []uint32) {
		for i, port := range ports {
			if port == 0 || port > math.MaxUint16 {
				s.Field(scheme+"_destination_ports").Index(i).Failf("use a port from 1 to 65535", "%d is not a port", port)
			}
			schemes[uint16(port)] = scheme
		}
	}
	add("http", cfg.GetHttpDestinationPorts())
	add("https", cfg.GetHttpsDestinationPorts())
	return schemes
}

// interfaceAddress returns this host's first address of one family that is not loopback, if it has one.
func interfaceAddress(ipv6 bool) string {
	addrs, _ := net.InterfaceAddrs()
	for _, addr := range addrs {
		if network, ok := addr.(*net.IPNet); ok && (network.IP.To4() == nil) == ipv6 && !network.IP.IsLoopback() {
			return network.IP.String()
		}
	}
	if ipv6 {
		return "::1"
	}
	return "127.0.0.1"
}

// isFirstHop reports whether clients connect directly, with no trusted proxy in between.
func (r *forwardingRules) isFirstHop() bool { return r.useRemoteAddress && r.trustedHops == 0 }

// entryFor returns what is appended to x-forwarded-for for a peer, if anything.
func (r *forwardingRules) entryFor(ip netip.Addr) string {
	switch {
	case r.ownAddress == "" || !ip.IsValid():
		return ""
	case ip.IsLoopback():
		return r.ownAddress
	}
	return ip.String()
}

// identifyClient sets the request's ClientIP and Internal. It returns the status that refuses the request, or 0.
func (r *forwardingRules) identifyClient(req *message.Request, p *peer) int {
	if r.detectors != nil {
		return r.detectClient(req, p)
	}
	list, forwarded := req.Header.Joined("x-forwarded-for")
	switch {
	case !forwarded:
		req.Info.Internal = r.useRemoteAddress && r.isInternal(p.ip)
	case !r.useRemoteAddress:
		if ip := lookup.ForwardedFor(list, r.trustedHops); ip.IsValid() {
			req.Info.ClientIP = ip
			req.Info.Internal = !strings.Contains(list, ",") && r.isInternal(ip)
		}
	case r.trustedHops > 0:
		if ip := lookup.ForwardedFor(list, r.trustedHops-1); ip.IsValid() {
			req.Info.ClientIP = ip
		}
	}
	return 0
}

func (r *forwardingRules) isInternal(ip netip.Addr) bool {
	if !ip.IsValid() {
		return r.internalUnixSockets
	}
	return inRanges(r.internalRanges, ip)
}

// describeClient sets the x-forwarded-* and x-envoy-* headers, and completes the scheme.
func (r *forwardingRules) describeClient(req *message.Request, p *peer, edge bool) {
	header := &req.Header
	if r.appendFor && p.forwardedFor != "" {
		appendToList(header, "x-forwarded-for", ",", p.forwardedFor)
	}
	firstHop := r.isFirstHop()
	if r.appendPort && p.localPort != 0 && (firstHop || !header.Has("x-forwarded-port")) {
		header.Set("x-forwarded-port", strconv.Itoa(int(p.localPort)))
	}

	proto, hasProto := header.Lookup("x-forwarded-proto")
	switch {
	case r.fixedScheme != "":
		req.Scheme = r.fixedScheme
		header.Set("x-forwarded-proto", r.fixedScheme)
	case firstHop || !hasProto:
		proto = p.scheme
		header.Set("x-forwarded-proto", proto)
	}
	req.Info.SchemeFollowsUpstream = r.upstreamScheme
	if req.Scheme == "" {
		if req.Scheme = strings.ToLower(proto); req.Scheme != "http" && req.Scheme != "https" {
			req.Scheme = p.scheme
		}
	}

	if req.Info.Internal {
		header.Add("x-envoy-internal", "true")
	} else if edge && req.Info.ClientIP.IsValid() {
		header.Set("x-envoy-external-address", req.Info.ClientIP.String())
	}
}
