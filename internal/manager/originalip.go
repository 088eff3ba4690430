package manager

import (
	"net/netip"
	"slices"
	"strings"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	customheaderv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/original_ip_detection/custom_header/v3"
	xffv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/original_ip_detection/xff/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/message"
)

// detector is one of original_ip_detection_extensions.
type detector interface {
	detect(header *message.Header, peer netip.Addr) detection
}

type detection struct {
	// client is invalid if the detector found none.
	client        netip.Addr
	mayBeInternal bool
	appendPeer    bool
	// refusal is the status to answer with, or 0.
	refusal int
}

func compileDetectors(s compile.Scope, cfg *hcmv3.HttpConnectionManager) (detectors []detector) {
	s = s.Field("original_ip_detection_extensions")
	list := cfg.GetOriginalIpDetectionExtensions()
	if len(list) > 0 && (cfg.GetUseRemoteAddress().GetValue() || cfg.GetXffNumTrustedHops() > 0) {
		s.Fail("use_remote_address or xff_num_trusted_hops says who the client is too", "remove those two, or these extensions")
	}
	for i, extension := range list {
		var (
			xff    xffv3.XffConfig
			custom customheaderv3.CustomHeaderConfig
		)
		switch at, packed := s.Index(i).Field("typed_config"), extension.GetTypedConfig(); {
		case packed.MessageIs(&xff):
			if compile.Unpack(at, packed, &xff) {
				detectors = append(detectors, compileXFFDetector(at, &xff))
			}
		case packed.MessageIs(&custom):
			if compile.Unpack(at, packed, &custom) {
				detectors = append(detectors, compileHeaderDetector(at, &custom))
			}
		default:
			at.Failf(`set "@type" to an XffConfig or a CustomHeaderConfig`, "type %q cannot detect a client's address", compile.TypeName(packed))
		}
	}
	return detectors
}

// xffDetector reads x-forwarded-for from the right, past a number of proxies or past those in some ranges.
type xffDetector struct {
	hops       int
	proxies    []netip.Prefix
	appendPeer bool
}

func compileXFFDetector(s compile.Scope, cfg *xffv3.XffConfig) *xffDetector {
	if cfg.GetXffTrustedCidrs() != nil && cfg.GetXffNumTrustedHops() > 0 {
		s.Field("xff_trusted_cidrs").Fail("xff_num_trusted_hops is set too", "keep one of the two")
	}
	return &xffDetector{
		hops:       int(cfg.GetXffNumTrustedHops()),
		proxies:    compile.Prefixes(s.Field("xff_trusted_cidrs").Field("cidrs"), cfg.GetXffTrustedCidrs().GetCidrs()),
		appendPeer: !compile.Bool(cfg.GetSkipXffAppend(), true),
	}
}

func (d *xffDetector) detect(header *message.Header, peer netip.Addr) detection {
	list, _ := header.Joined("x-forwarded-for")
	found := detection{appendPeer: d.appendPeer, mayBeInternal: !strings.Contains(list, ",")}
	switch {
	case len(d.proxies) == 0:
		found.client = lookup.ForwardedFor(list, d.hops)
	case !inRanges(d.proxies, peer):
		// The list is the client's own text, so the upstream must not find it last.
		found.appendPeer = true
	default:
		found.client = d.firstStranger(list)
	}
	return found
}

// firstStranger returns the last entry that is no trusted proxy, or else the first entry.
func (d *xffDetector) firstStranger(list string) (client netip.Addr) {
	const maxEntries = 20
	entries := strings.Count(list, ",") + 1
	if entries > maxEntries {
		return netip.Addr{}
	}
	for skip := range entries {
		if client = lookup.ForwardedFor(list, skip); !inRanges(d.proxies, client) {
			break
		}
	}
	return client
}

func inRanges(ranges []netip.Prefix, ip netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(ip) })
}

// headerDetector takes the client's address from a header that a proxy in front has set.
type headerDetector struct {
	name          string
	mayBeInternal bool
	refusal       int
}

func compileHeaderDetector(s compile.Scope, cfg *customheaderv3.CustomHeaderConfig) *headerDetector {
	d := &headerDetector{
		name:          compile.HeaderName(s.Field("header_name"), cfg.GetHeaderName()),
		mayBeInternal: cfg.GetAllowExtensionToSetAddressAsTrusted(),
	}
	if status := cfg.GetRejectWithStatus(); status != nil {
		if d.refusal = int(status.GetCode()); d.refusal < 400 {
			d.refusal = 403
		}
	}
	return d
}

func (d *headerDetector) detect(header *message.Header, _ netip.Addr) detection {
	if client := lookup.Address(header.Get(d.name)); client.IsValid() {
		return detection{client: client, mayBeInternal: d.mayBeInternal}
	}
	return detection{refusal: d.refusal}
}

// detectClient is identifyClient by extensions. It returns the status that refuses the request, or 0.
func (r *forwardingRules) detectClient(req *message.Request, p *peer) int {
	appended := p.forwardedFor == ""
	for _, d := range r.detectors {
		found := d.detect(&req.Header, p.ip)
		if found.refusal != 0 {
			return found.refusal
		}
		if found.appendPeer && !appended {
			appendToList(&req.Header, "x-forwarded-for", ",", p.forwardedFor)
			appended = true
		}
		if found.client.IsValid() {
			req.Info.ClientIP, req.Info.Internal = found.client, found.mayBeInternal && r.isInternal(found.client)
			break
		}
	}
	return 0
}
