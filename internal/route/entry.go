package route

import (
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/ratelimit"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/tracing"
)

// Entry is a matched route, or one cluster of a route with weighted clusters. It has
// either a [Forwarding] or a [Reply].
type Entry struct {
	name          string
	host          *hostFacts
	metadata      map[string]*structpb.Struct
	filters       filterSettings
	tracing       *tracing.Route
	responseEdits headerEdits
	forwarding    *Forwarding
	reply         *Reply
	// meter is nil unless the route has a stat_prefix.
	meter *meter
}

// hostFacts are what the routes of a virtual host share.
type hostFacts struct {
	name            string
	metadata        map[string]*structpb.Struct
	rateLimits      ratelimit.Rules
	virtualClusters []virtualCluster
}

// Name returns the route's name, which may be empty.
func (e *Entry) Name() string { return e.name }

// VirtualHostName returns the name of the route's virtual host.
func (e *Entry) VirtualHostName() string { return e.host.name }

// VirtualHostMetadata returns the filter_metadata of the route's virtual host.
func (e *Entry) VirtualHostMetadata() map[string]*structpb.Struct { return e.host.metadata }

// ClusterName returns the cluster that req is bound for, or "" if the proxy answers the route itself.
func (e *Entry) ClusterName(req *message.Request) string {
	if e.forwarding == nil {
		return ""
	}
	return e.forwarding.Cluster(req)
}

// Metadata returns the route's filter_metadata.
func (e *Entry) Metadata() map[string]*structpb.Struct { return e.metadata }

// RateLimits returns the rules of the route and its virtual host, or false if the proxy answers the route itself.
func (e *Entry) RateLimits(req *message.Request) (ratelimit.OfRoute, bool) {
	f := e.forwarding
	if f == nil {
		return ratelimit.OfRoute{}, false
	}
	return ratelimit.OfRoute{Cluster: f.Cluster(req), Route: f.rateLimits, VirtualHost: e.host.rateLimits, IncludeVirtualHost: f.includeHostLimits}, true
}

// Tracing returns nil if the route has neither tracing nor a decorator.
func (e *Entry) Tracing() *tracing.Route { return e.tracing }

// Forwarding returns nil if the proxy answers the route itself.
func (e *Entry) Forwarding() *Forwarding { return e.forwarding }

// Reply returns nil if the route leads to a cluster.
func (e *Entry) Reply() *Reply { return e.reply }

// FilterDisabled reports whether the route turns the filter off or on, and whether it does either.
func (e *Entry) FilterDisabled(filter string) (disabled, decided bool) {
	setting, found := e.filters.find(filter)
	return setting.disabled, found
}

// FilterConfig returns the filter's most specific configuration, or nil.
func (e *Entry) FilterConfig(filter string) message.FilterConfig {
	if setting, _ := e.filters.find(filter); len(setting.configs) > 0 {
		return setting.configs[len(setting.configs)-1]
	}
	return nil
}

// Upgrade reports whether the route allows a kind of upgrade, and whether it says
// anything about it. The kind is in lower case, and is "connect" for CONNECT.
func (e *Entry) Upgrade(kind string) (allowed, decided bool) {
	if e.forwarding != nil {
		allowed, decided = e.forwarding.upgrades[kind]
	}
	return allowed, decided
}

// IdleTimeout returns the stream idle timeout, if the route sets one. Zero turns it off.
func (e *Entry) IdleTimeout() (time.Duration, bool) {
	if e.forwarding == nil {
		return 0, false
	}
	return e.forwarding.limits.idle.get()
}

// MaxStreamDuration returns how long req may take from its start, if the route sets
// that. Zero turns the limit off.
func (e *Entry) MaxStreamDuration(req *message.Request) (time.Duration, bool) {
	if e.forwarding == nil {
		return 0, false
	}
	return e.forwarding.limits.maxStreamDuration(req)
}

// EditResponse makes the configured changes to a response's headers.
func (e *Entry) EditResponse(req *message.Request, resp *message.Response) {
	if len(e.responseEdits) == 0 {
		return
	}
	in := format.Input{Request: req, Response: resp, Info: req.Info}
	if !resp.Local {
		e.responseEdits.apply(&resp.Header, in)
		return
	}
	// The content type of our own reply is a default that an edit replaces, unless gRPC needs it.
	contentType, typed := resp.Header.Lookup("content-type")
	resp.Header.Del("content-type")
	e.responseEdits.apply(&resp.Header, in)
	if typed && (req.IsGRPC() || !resp.Header.Has("content-type")) {
		resp.Header.Set("content-type", contentType)
	}
}
