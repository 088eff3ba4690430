package admin_test

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/telemetry/logging"
)

// controlled returns a source that writes down what is done to it.
func controlled() (admin.Source, *strings.Builder) {
	source, done := newSource(admin.Live), new(strings.Builder)
	source.Controls = admin.Controls{
		Drain:                func(drain admin.Drain) { fmt.Fprintf(done, "%+v", drain) },
		SetHealthCheckFailed: func(failed bool) { fmt.Fprint(done, "failed ", failed) },
		ReopenLogs:           func() { done.WriteString("reopen") },
		Quit:                 func() { done.WriteString("quit") },
		LogLevels:            logging.LevelsOf(slog.New(logging.NewHandler(io.Discard, slog.LevelInfo))),
		ModifyRuntime: func(changes map[string]string) error {
			if changes["bad"] != "" {
				return errors.New("no admin layer")
			}
			fmt.Fprint(done, changes)
			return nil
		},
	}
	return source, done
}

func post(source admin.Source, target, form string, headers ...string) (status int, body string) {
	req := httptest.NewRequest(http.MethodPost, "http://admin"+target, strings.NewReader(form))
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	reply := httptest.NewRecorder()
	admin.NewHandler(source).ServeHTTP(reply, req)
	return reply.Code, reply.Body.String()
}

func TestCommands(t *testing.T) {
	tests := []struct {
		target, form string
		status       int
		done         string
	}{
		{"/drain_listeners", "", 200, "{Graceful:false InboundOnly:false SkipExit:false}"},
		{"/drain_listeners?inboundonly&graceful", "", 200, "{Graceful:true InboundOnly:true SkipExit:false}"},
		{"/drain_listeners?graceful&skip_exit", "", 200, "{Graceful:true InboundOnly:false SkipExit:true}"},
		{"/drain_listeners?skip_exit", "", 400, ""},
		{"/drain_listeners?gently", "", 400, ""},
		{"/healthcheck/fail", "", 200, "failed true"},
		{"//healthcheck/ok", "", 200, "failed false"},
		{"/reopen_logs", "", 200, "reopen"},
		{"/quitquitquit", "", 200, "quit"},
		{"/quitquitquit?later", "", 400, ""},
		{"/runtime_modify?a=1&b=", "", 200, "map[a:1 b:]"},
		{"/runtime_modify", "a=x+y%2B", 200, "map[a:x y+]"},
		{"/runtime_modify", "a=" + strings.Repeat("x", 1<<20), 400, ""},
		{"/runtime_modify", "", 400, ""},
		{"/runtime_modify?bad=1", "", 503, ""},
	}
	for _, tt := range tests {
		source, done := controlled()
		status, body := post(source, tt.target, tt.form)
		if status != tt.status || done.String() != tt.done || (body == "OK\n") != (status == 200) {
			t.Errorf("%s = %d %q and did %q, want %d and %q", tt.target, status, body, done, tt.status, tt.done)
		}
	}
}

func TestCommandsAreGuarded(t *testing.T) {
	source, done := controlled()
	for _, target := range []string{
		"/drain_listeners", "/healthcheck/fail", "/healthcheck/ok", "/logging?level=off", "/quitquitquit", "/reopen_logs", "/reset_counters", "/runtime_modify?a=1",
	} {
		if status, body := get(source, target); status != 405 || body != "Method GET not allowed, POST required.\n" {
			t.Errorf("GET %s = %d %q", target, status, body)
		}
		for _, header := range [][]string{{"Origin", "https://other.example"}, {"Origin", "null"}, {"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "same-site"}} {
			if status, _ := post(source, target, "", header...); status != 403 {
				t.Errorf("%s with %v = %d, want 403", target, header, status)
			}
		}
	}
	if done.Len() > 0 {
		t.Errorf("refused requests did %q", done)
	}
	if status, _ := post(source, "/reopen_logs", "", "Origin", "http://admin"); status != 200 {
		t.Errorf("a request from the port's own origin = %d", status)
	}
}

func TestResetCountersStayUsed(t *testing.T) {
	source, _ := controlled()
	post(source, "/reset_counters", "")
	if _, page := get(source, "/stats?usedonly&type=Counters"); page != "cluster.a.rq_total: 0\n" {
		t.Errorf("page = %q", page)
	}
}

func TestLogging(t *testing.T) {
	source, _ := controlled()
	for _, step := range []struct {
		query  string
		status int
		want   string
	}{
		{"", 200, "active loggers:\n  admin: info\n"},
		{"level=off&paths=", 200, "  http: off\n"},
		{"router=debug", 200, "  http: debug\n"},
		{"paths=admin:trace,config:warn", 200, "  admin: trace\n  config: warning\n"},
		{"paths=admin:error,nothing:error", 400, "  admin: trace\n"},
		{"paths=admin:error,config:loud", 400, "  admin: trace\n"},
		{"level=loud", 400, "  admin: trace\n"},
		{"admin=error&http=error", 400, "  admin: trace\n"},
	} {
		if status, body := post(source, "/logging?"+step.query, ""); status != step.status || !strings.Contains(body, step.want) {
			t.Errorf("%s = %d %q, want %d with %q", step.query, status, body, step.status, step.want)
		}
	}
	source.LogLevels = nil
	if status, _ := post(source, "/logging?level=off", ""); status != 501 {
		t.Errorf("status = %d with a log of someone else's, want 501", status)
	}
}
