// Package admin serves the pages of the admin port, in Envoy's forms where Envoy has them.
package admin

import (
	"fmt"
	"io"
	"net/http"
	"path"
	"strings"
	"unicode"

	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/telemetry/stats"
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

// Source is the proxy that the pages show. Every field is required, and the functions
// are called concurrently.
type Source struct {
	Stats *stats.Store
	State func() State
	// Waiting lists what readiness waits for, and afterwards what is still missing.
	Waiting func() []string
	// ConfigDump returns the parts of /config_dump, which are redacted on a copy.
	ConfigDump func() []proto.Message
	// Notes lists the harmless fields that are left out, and the warnings.
	Notes func() []string
	// Listeners lists those that are bound.
	Listeners func() []Listener
}

type handler struct {
	source Source
	pages  []page
}

type page struct {
	path, help string
	// serve writes nothing if it refuses.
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
	h.pages = []page{
		{"/", "this list", h.serveHelp},
		{"/config_dump", "the configuration, with secrets redacted (resource, name_regex)", h.serveConfigDump},
		{"/config_notes", "fields that are left out as harmless, and warnings", h.serveNotes},
		{"/help", "this list", h.serveHelp},
		{"/listeners", "each listener and the address that it is bound to (format=text|json)", h.serveListeners},
		{"/ready", "the state, with status 200 if it is LIVE and 503 otherwise", h.serveReady},
		{"/ready/waiting", "the state, and what is awaited or still missing", h.serveWaiting},
		{"/stats", "statistics (filter, usedonly, format=text|json|prometheus)", h.serveStats},
		{"/stats/prometheus", "statistics for Prometheus (filter, usedonly)", h.servePrometheus},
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
	for _, p := range h.pages {
		if p.path == wanted {
			return p.serve(w, parseQuery(req.URL.RawQuery))
		}
	}
	return &refusal{http.StatusNotFound, "invalid path. " + h.help()}
}

func (h *handler) help() string {
	lines := []string{"admin commands are:"}
	for _, p := range h.pages {
		lines = append(lines, "  "+p.path+": "+p.help)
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
	writeLines(w, prefix, h.source.Waiting())
	return nil
}

func (h *handler) serveNotes(w http.ResponseWriter, _ query) *refusal {
	writeLines(w, "", h.source.Notes())
	return nil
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
