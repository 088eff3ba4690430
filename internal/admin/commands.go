package admin

import (
	"fmt"
	"io"
	"maps"
	"mime"
	"net/http"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/telemetry/logging"
)

// Controls are what the admin port can do to a proxy.
type Controls struct {
	Drain                func(Drain)
	SetHealthCheckFailed func(bool)
	ModifyRuntime        func(map[string]string) error
	ReopenLogs           func()
	// Quit is called once its reply has been sent.
	Quit func()
	// LogLevels is nil if the log is not the proxy's to control.
	LogLevels *logging.Levels
}

// Drain is the parameters of /drain_listeners.
type Drain struct{ Graceful, InboundOnly, SkipExit bool }

const maxFormBytes = 1 << 20

// serveCommand guards a page that changes something.
func (p page) serveCommand(w http.ResponseWriter, req *http.Request) *refusal {
	if req.Method != http.MethodPost {
		w.Header().Set("Allow", http.MethodPost)
		return &refusal{http.StatusMethodNotAllowed, "Method " + req.Method + " not allowed, POST required."}
	}
	// Any web page can have its visitor's browser post a form to a port on loopback.
	if new(http.CrossOriginProtection).Check(req) != nil {
		return &refusal{http.StatusForbidden, "a browser sent this request for another site; send it with a tool such as curl"}
	}
	raw := req.URL.RawQuery
	if kind, _, _ := mime.ParseMediaType(req.Header.Get("Content-Type")); raw == "" && kind == "application/x-www-form-urlencoded" {
		form, err := io.ReadAll(http.MaxBytesReader(w, req.Body, maxFormBytes))
		if err != nil {
			return badRequest("the form cannot be read: %v; send at most %d bytes", err, maxFormBytes)
		}
		raw = strings.ReplaceAll(string(form), "+", " ")
	}
	return p.serve(w, parseQuery(raw))
}

// command returns a page that takes no parameters and cannot fail.
func command(act func()) func(http.ResponseWriter, query) *refusal {
	return func(w http.ResponseWriter, q query) *refusal {
		if refused := q.allowOnly(); refused != nil {
			return refused
		}
		act()
		return writeOK(w)
	}
}

func writeOK(w http.ResponseWriter) *refusal {
	// With its length given, the reply is whole as soon as it is flushed.
	w.Header().Set("Content-Length", "3")
	fmt.Fprintln(w, "OK")
	return nil
}

func (h *handler) quit(w http.ResponseWriter, q query) *refusal {
	if refused := q.allowOnly(); refused != nil {
		return refused
	}
	writeOK(w)
	_ = http.NewResponseController(w).Flush() // A client that has gone still asked.
	h.source.Quit()
	return nil
}

func (h *handler) drainListeners(w http.ResponseWriter, q query) *refusal {
	if refused := q.allowOnly("graceful", "inboundonly", "skip_exit"); refused != nil {
		return refused
	}
	drain := Drain{Graceful: q.has("graceful"), InboundOnly: q.has("inboundonly"), SkipExit: q.has("skip_exit")}
	if drain.SkipExit && !drain.Graceful {
		return badRequest("skip_exit requires graceful")
	}
	h.source.Drain(drain)
	return writeOK(w)
}

func (h *handler) resetCounters() {
	for _, counter := range h.source.Stats.Counters() {
		counter.Stat.Reset()
	}
}

func (h *handler) modifyRuntime(w http.ResponseWriter, q query) *refusal {
	if len(q) == 0 {
		return badRequest("usage: /runtime_modify?key1=value1&key2=value2, or the same as a form; an empty value removes a key")
	}
	if err := h.source.ModifyRuntime(q); err != nil {
		return &refusal{http.StatusServiceUnavailable, err.Error()}
	}
	return writeOK(w)
}

func (h *handler) changeLogLevels(w http.ResponseWriter, q query) *refusal {
	levels := h.source.LogLevels
	if levels == nil {
		return &refusal{http.StatusNotImplemented, "the log belongs to the program that embeds this proxy; change its levels there"}
	}
	if err := setLevels(levels, q); err != nil {
		return badRequest("error: %v\n\nusage: /logging?level=LEVEL, /logging?NAME=LEVEL or /logging?paths=NAME:LEVEL,NAME:LEVEL\n%s", err, listLevels(levels))
	}
	fmt.Fprintln(w, listLevels(levels))
	return nil
}

// setLevels changes nothing unless all of q is good.
func setLevels(levels *logging.Levels, q query) error {
	// Envoy's own form sends both of these, one of them empty.
	maps.DeleteFunc(q, func(name, value string) bool { return value == "" && (name == "level" || name == "paths") })
	if len(q) > 1 {
		return fmt.Errorf("%d parameters are given, and only one is allowed", len(q))
	}
	if q.has("level") {
		level, err := logging.ParseLevel(q["level"])
		if err == nil {
			levels.SetAll(level)
		}
		return err
	}
	list := q["paths"]
	for name, level := range q {
		if name != "paths" {
			list = name + ":" + level
		}
	}
	changes, err := logging.ParseComponentLevels(list)
	for _, change := range changes {
		if !levels.Has(change.Component) {
			return fmt.Errorf("unknown logger name %q", change.Component)
		}
	}
	for _, change := range changes {
		levels.Set(change.Component, change.Level)
	}
	return err
}

func listLevels(levels *logging.Levels) string {
	list, names := "active loggers:\n", levels.Names()
	for _, component := range slices.Sorted(maps.Keys(names)) {
		list += "  " + component + ": " + names[component] + "\n"
	}
	return list
}
