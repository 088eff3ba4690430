package admin

import (
	"cmp"
	"fmt"
	"net/http"
	"path"
	"strings"

	"github.com/sendling/sendling/internal/xds"
)

func (h *handler) serveControlPlane(w http.ResponseWriter, _ query) *refusal {
	var lines []string
	for _, lockout := range h.source.Lockouts() {
		lines = append(lines, "locked out: "+redactProse(lockout))
	}
	for _, subscription := range h.source.Subscriptions() {
		lines = append(lines, describeSubscription(subscription)...)
	}
	if len(lines) == 0 {
		lines = []string{"no subscriptions"}
	}
	writeLines(w, "", lines)
	return nil
}

func describeSubscription(s xds.Status) []string {
	state, version := "connected", "none accepted yet"
	if !s.Connected {
		state = strings.TrimSuffix("not connected: "+redactProse(s.Obstacle), ": ")
	}
	if s.Accepted {
		version = fmt.Sprintf("%q", s.Version)
	}
	kind := strings.TrimPrefix(path.Ext(s.TypeURL), ".")
	lines := []string{
		kind + " " + cmp.Or(strings.Join(s.Names, ", "), "*"),
		"  source: " + redactProse(s.Source),
		"  state: " + state,
		"  version: " + version,
	}
	if s.Rejection != nil {
		for reason := range strings.SplitSeq(redactProse(s.Rejection.Err.Error()), "\n") {
			lines = append(lines, fmt.Sprintf("  rejected %q: %s", s.Rejection.Version, reason))
		}
	}
	return lines
}
