// Package alpn is Istio's istio.alpn filter. By the protocols that it offers, a sidecar tells
// HTTP from other traffic on a port that no service declares.
package alpn

import (
	"strings"

	alpnv2 "istio.io/api/envoy/config/filter/http/alpn/v2alpha1"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// maxName is the longest name of a protocol that TLS can carry.
const maxName = 255

// Extension registers the filter.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&alpnv2.FilterConfig{}, "alpn_override"),
			support.Honour(&alpnv2.FilterConfig_AlpnOverride{}, "upstream_protocol", "alpn_override"),
		},
		HTTPFilter: extension.NewFactory(build),
	}
}

type filter struct{ override message.ALPNOverride }

func build(ctx extension.Context, cfg *alpnv2.FilterConfig) message.Filter {
	lists := make(map[alpnv2.FilterConfig_Protocol]string)
	for i, entry := range cfg.GetAlpnOverride() {
		for j, name := range entry.GetAlpnOverride() {
			if name == "" || len(name) > maxName || strings.Contains(name, ",") {
				ctx.Field("alpn_override").Index(i).Field("alpn_override").Index(j).Fail(
					"this is not the name of one protocol", "write 1 to 255 bytes, without a comma")
			}
		}
		if _, listed := lists[entry.GetUpstreamProtocol()]; !listed {
			lists[entry.GetUpstreamProtocol()] = strings.Join(entry.GetAlpnOverride(), ",")
		}
	}
	// No upstream is spoken to in HTTP/1.0, here or in Envoy.
	return &filter{message.ALPNOverride{HTTP1: lists[alpnv2.FilterConfig_HTTP11], HTTP2: lists[alpnv2.FilterConfig_HTTP2]}}
}

// RoundTrip leaves the choice of a list to the cluster, since a later filter may yet change the route.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	req.Info.ALPN = &f.override
	return next.RoundTrip(req)
}
