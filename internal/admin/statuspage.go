package admin

import (
	"encoding/json"
	"net/http"
	"strings"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"

	"github.com/sendling/sendling/internal/admin/statuspage"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/telemetry/activity"
)

// Overview is what the status page shows beyond the other pages.
type Overview struct {
	Secrets  []secret.Overview
	KeySets  []jwks.Overview
	Activity *activity.Log
	// ClusterTitle returns the name to list a cluster under, or "" to leave it out.
	ClusterTitle func(name string) string
}

// isFromBrowser is false for the Accept of curl and of HTTP libraries, some of which list text/html too.
func isFromBrowser(req *http.Request) bool {
	return strings.HasPrefix(req.Header.Get("Accept"), "text/html,application/xhtml+xml")
}

func serveStatusPage(w http.ResponseWriter, _ query) *refusal {
	statuspage.Serve(w)
	return nil
}

func (h *handler) serveStatusReport(w http.ResponseWriter, _ query) *refusal {
	s, overview := &h.source, h.source.Overview()
	compact, err := json.Marshal(statuspage.NewReport(statuspage.Facts{
		Started: s.Started, State: s.State().String(), Waiting: s.Waiting(),
		Secrets: overview.Secrets, KeySets: overview.KeySets, Activity: overview.Activity,
		Subscriptions: s.Subscriptions(), Lockouts: s.Lockouts(),
		Upstreams: statuspage.Upstreams(s.Clusters(), overview.ClusterTitle, diagnose),
	}, redactProse))
	return writeIndented(w, compact, err)
}

func diagnose(host *adminv3.HostStatus) (address, fault string) {
	if flags, unhealthy := strings.CutPrefix(healthFlags(host.GetHealthStatus()), "/"); unhealthy {
		fault = strings.ReplaceAll(flags, "/", ", ")
	}
	return addressText(host.GetAddress()), fault
}
