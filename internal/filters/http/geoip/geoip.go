// Package geoip looks a client's address up in MaxMind databases, and tells later filters and
// the upstream what it found in request headers.
package geoip

import (
	"net/netip"

	geoipv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/geoip/v3"
	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/geoip_providers/common/v3"
	maxmindv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/geoip_providers/maxmind/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extension registers envoy.filters.http.geoip.
func Extension() extension.Extension {
	facts := []string{
		"country", "city", "region", "asn", "asn_org", "isp", "apple_private_relay", "anon", "anon_vpn", "anon_hosting", "anon_tor", "anon_proxy",
	}
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&geoipv3.Geoip{}, "xff_config", "custom_header_config", "provider"),
			support.Honour(&geoipv3.Geoip_XffConfig{}, "xff_num_trusted_hops"),
			support.Honour(&geoipv3.Geoip_CustomHeaderConfig{}, "header_name"),
			support.Honour(&maxmindv3.MaxMindConfig{},
				"city_db_path", "country_db_path", "asn_db_path", "isp_db_path", "anon_db_path", "common_provider_config"),
			support.Honour(&commonv3.CommonGeoipProviderConfig{}, "geo_headers_to_add", "geo_field_keys"),
			support.Honour(&commonv3.CommonGeoipProviderConfig_GeolocationFieldKeys{}, facts...),
			support.Honour(&commonv3.CommonGeoipProviderConfig_GeolocationHeadersToAdd{}, append(facts, "is_anon")...),
		},
		HTTPFilter: extension.NewFactory(newFilter),
	}
}

type filter struct {
	trustedHops int
	// addressHeader is "" unless a header of its own holds the address.
	addressHeader string
	databases     []*database
	total         *stats.Counter
}

func newFilter(ctx extension.Context, cfg *geoipv3.Geoip) message.Filter {
	f := &filter{trustedHops: int(cfg.GetXffConfig().GetXffNumTrustedHops()), total: ctx.Stats.Sub("geoip").Counter("total")}
	if custom := cfg.GetCustomHeaderConfig(); custom != nil {
		at := ctx.Scope.Field("custom_header_config")
		if f.addressHeader = compile.HeaderName(at.Field("header_name"), custom.GetHeaderName()); cfg.GetXffConfig() != nil {
			at.Fail("xff_config is set too", "keep one of the two")
		}
	}
	var provider maxmindv3.MaxMindConfig
	if at := ctx.Field("provider").Field("typed_config"); compile.Unpack(at.Scope, cfg.GetProvider().GetTypedConfig(), &provider) {
		f.databases = compileDatabases(at, &provider)
	}
	return f
}

// RoundTrip refuses a request that it cannot look up, since a policy may deny by what is found.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	f.total.Inc()
	ip := f.client(req)
	for _, db := range f.databases {
		for _, fact := range db.facts {
			req.Header.Del(fact.header) // Or a client that is in no database could say where it is.
		}
	}
	for _, db := range f.databases {
		if !db.describe(ip, &req.Header) {
			return message.LocalReply(req, 503, "", "geoip_lookup_failed"), nil
		}
	}
	return next.RoundTrip(req)
}

func (f *filter) client(req *message.Request) (ip netip.Addr) {
	if f.addressHeader != "" {
		ip = lookup.Address(req.Header.Get(f.addressHeader))
	} else if f.trustedHops > 0 {
		list, _ := req.Header.Joined("x-forwarded-for")
		ip = lookup.ForwardedFor(list, f.trustedHops)
	}
	if !ip.IsValid() {
		return req.Info.ClientIP
	}
	return ip
}
