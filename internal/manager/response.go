package manager

import (
	"cmp"
	"sync/atomic"
	"time"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/message"
)

// responseRules say how a response's headers are cleaned and completed after the filters ran.
type responseRules struct {
	serverName   string
	serverHeader hcmv3.HttpConnectionManager_ServerHeaderTransformation
	via          string
	echoID       bool
	date         *atomic.Pointer[date]
}

// date is the Date header for one second.
type date struct {
	second int64
	text   string
}

func compileResponseRules(cfg *hcmv3.HttpConnectionManager) responseRules {
	return responseRules{
		serverName:   cmp.Or(cfg.GetServerName(), "envoy"),
		serverHeader: cfg.GetServerHeaderTransformation(),
		via:          cfg.GetVia(),
		echoID:       cfg.GetAlwaysSetRequestIdInResponse(),
		date:         new(atomic.Pointer[date]),
	}
}

func (r *responseRules) apply(req *message.Request, resp *message.Response) {
	header := &resp.Header
	dropHopByHop(header, resp.Status == 101)
	if r.serverHeader == hcmv3.HttpConnectionManager_OVERWRITE ||
		r.serverHeader == hcmv3.HttpConnectionManager_APPEND_IF_ABSENT && !header.Has("server") {
		header.Set("server", r.serverName)
	}
	if !header.Has("date") {
		header.Add("date", r.currentDate())
	}
	if r.via != "" {
		appendToList(header, "via", ", ", r.via)
	}
	if r.echoID || req.Info.Internal && req.Header.Has("x-envoy-force-trace") {
		if id, ok := req.Header.Lookup("x-request-id"); ok && !req.Header.IsCredential("x-request-id") {
			header.Set("x-request-id", id)
		}
	}
}

func (r *responseRules) currentDate() string {
	now := time.Now()
	cached := r.date.Load()
	if cached == nil || cached.second != now.Unix() {
		cached = &date{now.Unix(), now.UTC().Format("Mon, 02 Jan 2006 15:04:05 GMT")}
		r.date.Store(cached)
	}
	return cached.text
}
