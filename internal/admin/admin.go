// Package admin serves the pages of the admin port, in Envoy's forms where Envoy has them.
package admin

import (
	"fmt"
	"io"
	"net/http"
	"path"
	"strconv"
	"strings"
	"time"
	"unicode"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
)

// State is how far a proxy is in its life.
type State uint8

// The states, in the order in which a proxy passes through them.
const (
	PreInitializing State = iota // waiting for clusters
	Initializing                 // waiting for listeners
	Live
	Draining
)

// String returns the name that /ready gives.
func (s State) String() string {
	return [...]string{"PRE_INITIALIZING", "INITIALIZING", "LIVE", "DRAINING"}[s]
}

// Proto returns the state as /server_info and the gauge server.state give it.
func (s State) Proto() adminv3.ServerInfo_State {
	return adminv3.ServerInfo_State(adminv3.ServerInfo_State_value[s.String()])
}

// Source is the proxy that the pages show. Every field is required unless it says
// otherwise, and the functions are called concurrently.
type Source struct {
	Controls
	Stats   *stats.Store
	Started time.Time
	// Node and CommandLine are redacted on a copy. CommandLine may be nil.
	Node        *corev3.Node
	CommandLine *adminv3.CommandLineOptions

	// Allows is nil if every page may be asked for.
	Allows func(path string) bool

	State func() State
	// Waiting lists what readiness waits for, and afterwards what is still missing.
	Waiting func() []string
	// ConfigDump returns the parts of /config_dump, which are redacted on a copy.
	ConfigDump func(includeEndpoints bool) []proto.Message
	// Notes lists the harmless fields that are left out, and the warnings.
	Notes func() []string
	// Listeners lists those that are bound.
	Listeners     func() []Listener
	Clusters      func() *adminv3.Clusters
	Certificates  func() *adminv3.Certificates
	Runtime       func() runtimekeys.Page
	Subscriptions func() []xds.Status
	// Lockouts describes each credential that a control plane refuses.
	Lockouts func() []string
	Overview func() Overview
	// Mesh returns /mesh as JSON. It is nil unless the proxy has joined a mesh.
	Mesh func() ([]byte, error)
}

type handler struct {
	source Source
	pages  []page
}

type page struct {
	// method is POST for a page that changes something, and otherwise empty.
	method, path, help string
	// serve writes nothing if it refuses. It is nil for a profile, which needs the request's context.
	serve func(http.ResponseWriter, query) *refusal
}

// refusal is a plain reply in place of a page.
type refusal struct {
	status int
	text   string
}

func badRequest(format string, args ...any) *refusal {
	return &refusal{http.StatusBadRequest, fmt.Sprintf(format, args...)}
}

// NewHandler returns the handler of the admin port.
func NewHandler(source Source) http.Handler {
	h := &handler{source: source}
	const post = http.MethodPost
	h.pages = []page{
		{"", "/", "this list", h.serveHelp},
		{"", "/certs", "the certificates in use", h.serveCertificates},
		{"", "/clusters", "each cluster and its endpoints (format=text|json)", h.serveClusters},
		{"", "/config_dump", "the configuration, with secrets redacted (resource, mask, name_regex, include_eds)", h.serveConfigDump},
		{"", "/config_notes", "fields that are left out as harmless, and warnings", h.serveNotes},
		{"", "/control_plane", "each subscription, its latest rejection, and credentials that are refused", h.serveControlPlane},
		{"", mutexProfilePath, "a profile of waits for locks, for go tool pprof (seconds)", nil},
		{"", cpuProfilePath, "a CPU profile, for go tool pprof (seconds)", nil},
		{post, "/drain_listeners", "stop accepting connections (graceful, inboundonly, skip_exit)", h.drainListeners},
		{post, "/healthcheck/fail", "fail health checks, and ask clients to close", command(func() { source.SetHealthCheckFailed(true) })},
		{post, "/healthcheck/ok", "undo /healthcheck/fail", command(func() { source.SetHealthCheckFailed(false) })},
		{"", "/help", "this list", h.serveHelp},
		{"", "/listeners", "each listener and the address that it is bound to (format=text|json)", h.serveListeners},
		{post, "/logging", "list or change log levels (level, paths, or a component's name)", h.changeLogLevels},
		{"", "/memory", "the memory in use", serveMemory},
		{"", "/mesh", "the mesh's workloads, services and policies, as in ztunnel's /config_dump", h.serveMesh},
		{post, "/quitquitquit", "exit at once", h.quit},
		{"", "/ready", "the state, with status 200 if it is LIVE and 503 otherwise", h.serveReady},
		{"", "/ready/waiting", "the state, and what is awaited or still missing", h.serveWaiting},
		{post, "/reopen_logs", "reopen log files", command(source.ReopenLogs)},
		{post, "/reset_counters", "set every counter to zero", command(h.resetCounters)},
		{"", "/runtime", "runtime keys, layer by layer", h.serveRuntime},
		{post, "/runtime_modify", "set runtime keys, or remove them with empty values (key=value)", h.modifyRuntime},
		{"", "/server_info", "the version, state, command line and node", h.serveServerInfo},
		{"", "/stats", "statistics (filter, usedonly, type, format=text|json|prometheus)", h.serveStats},
		{"", "/stats/prometheus", "statistics for Prometheus (filter, usedonly, type, text_readouts)", h.servePrometheus},
		{"", "/status", "the status page, for a browser", serveStatusPage},
		{"", "/status.json", "what the status page shows", h.serveStatusReport},
	}
	return h
}

func (h *handler) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	w.Header().Set("Content-Type", "text/plain; charset=UTF-8")
	w.Header().Set("Cache-Control", "no-cache, max-age=0")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if refused := h.serve(w, req); refused != nil {
		w.WriteHeader(refused.status)
		fmt.Fprintln(w, refused.text)
	}
}

// serve does without http.ServeMux, which would answer //stats with a redirect.
func (h *handler) serve(w http.ResponseWriter, req *http.Request) *refusal {
	wanted := path.Clean("/" + req.URL.Path)
	if wanted == "/" && isFromBrowser(req) {
		wanted = "/status"
	}
	if h.source.Allows != nil && !h.source.Allows(wanted) {
		return &refusal{http.StatusForbidden, "request to path " + strconv.Quote(wanted) + " not allowed"}
	}
	for _, p := range h.pages {
		switch {
		case p.path != wanted:
		case p.serve == nil:
			return serveProfile(req.Context(), w, p.path, parseQuery(req.URL.RawQuery))
		case p.method == http.MethodPost:
			return p.serveCommand(w, req)
		default:
			return p.serve(w, parseQuery(req.URL.RawQuery))
		}
	}
	return &refusal{http.StatusNotFound, "invalid path. " + h.help()}
}

func (h *handler) help() string {
	lines := []string{"admin commands are:"}
	for _, p := range h.pages {
		name := p.path
		if p.method != "" {
			name += " (" + p.method + ")"
		}
		lines = append(lines, "  "+name+": "+p.help)
	}
	return strings.Join(lines, "\n")
}

func (h *handler) serveHelp(w http.ResponseWriter, _ query) *refusal {
	fmt.Fprintln(w, h.help())
	return nil
}

func (h *handler) serveReady(w http.ResponseWriter, _ query) *refusal {
	state := h.source.State()
	if state != Live {
		return &refusal{http.StatusServiceUnavailable, state.String()}
	}
	fmt.Fprintln(w, state)
	return nil
}

func (h *handler) serveWaiting(w http.ResponseWriter, _ query) *refusal {
	state := h.source.State()
	fmt.Fprintln(w, state)
	prefix := "waiting for: "
	if state >= Live {
		prefix = "still missing: "
	}
	var reasons []string
	for _, reason := range h.source.Waiting() {
		reasons = append(reasons, redactProse(reason))
	}
	writeLines(w, prefix, reasons)
	return nil
}

func (h *handler) serveNotes(w http.ResponseWriter, _ query) *refusal {
	writeLines(w, "", h.source.Notes())
	return nil
}

func (h *handler) serveMesh(w http.ResponseWriter, _ query) *refusal {
	if h.source.Mesh == nil {
		return &refusal{http.StatusNotFound, "this proxy has joined no mesh"}
	}
	page, err := h.source.Mesh()
	return writeIndented(w, page, err)
}

// writeLines keeps each item to one line, whatever names it holds.
func writeLines(w io.Writer, prefix string, items []string) {
	for _, item := range items {
		fmt.Fprintln(w, prefix+strings.Map(func(r rune) rune {
			if unicode.IsControl(r) {
				return ' '
			}
			return r
		}, item))
	}
}
