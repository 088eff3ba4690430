package accesslog

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	accesslogv3 "github.com/envoyproxy/go-control-plane/envoy/config/accesslog/v3"
	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const pathLine = `log_format {text_format: "%REQ(:path)%\n"}`

func typed(kind, body string) string {
	return fmt.Sprintf("typed_config {[type.googleapis.com/envoy.extensions.access_loggers.%s] {%s}}", kind, body)
}

func toStdout(body string) string { return typed("stream.v3.StdoutAccessLog", body) }

func toFile(path, body string) string {
	return typed("file.v3.FileAccessLog", fmt.Sprintf("path: %q %s", path, body))
}

type lockedBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

type fixture struct {
	*Sinks
	t                        *testing.T
	stdout, stderr, warnings lockedBuffer
	stats                    stats.Store
}

// newFixture collects standard output itself if stdout is nil.
func newFixture(t *testing.T, stdout io.Writer) *fixture {
	f := &fixture{t: t}
	if stdout == nil {
		stdout = &f.stdout
	}
	f.Sinks = NewSinks(stdout, &f.stderr, slog.New(slog.NewTextHandler(&f.warnings, nil)), f.stats.Root())
	t.Cleanup(f.Close)
	return f
}

func (f *fixture) compile(config string) (Loggers, *compile.Resource) {
	resource := compiletest.NewResource(f.t)
	cfg := compiletest.Parse(f.t, new(accesslogv3.AccessLog), config)
	return f.Compile(resource.Scope(), []*accesslogv3.AccessLog{cfg}), resource
}

func (f *fixture) start(config string) (Loggers, *compile.Resource) {
	loggers, resource := f.compile(config)
	compiletest.Start(f.t, resource)
	return loggers, resource
}

func (f *fixture) count(name string) uint64 {
	return f.stats.Root().Counter("filesystem." + name).Value()
}

func entry(path string) format.Input {
	start := time.Date(2026, time.January, 2, 3, 4, 5, 678e6, time.UTC)
	info := &message.Info{Start: start, Protocol: message.HTTP11, Upstream: message.UpstreamInfo{Host: "10.0.0.9:80"}}
	req := &message.Request{Method: "GET", Authority: "shop.test", Path: path, Info: info}
	return format.Input{Request: req, Response: &message.Response{Status: 404}, Info: info, End: start.Add(7 * time.Millisecond)}
}

func wantFile(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s = %q, %v, want %q", filepath.Base(path), got, err, want)
	}
}

// settle lets every sink in the bubble flush.
func settle() {
	time.Sleep(100 * time.Millisecond)
	synctest.Wait()
}

func TestTablesNameRealFields(t *testing.T) {
	if _, err := support.NewChecker(Tables()); err != nil {
		t.Error(err)
	}
}

func TestFormats(t *testing.T) {
	const fields = `{fields {key: "code" value {string_value: "%RESPONSE_CODE%"}} fields {key: "no" value {string_value: "%REQ(no)%"}}}`
	const noQuery = `formatters {name: "q" typed_config {[type.googleapis.com/envoy.extensions.formatter.req_without_query.v3.ReqWithoutQuery] {}}}`
	tests := []struct{ config, stdout, stderr string }{
		{toStdout(""), `[2026-01-02T03:04:05.678Z] "GET /a?b HTTP/1.1" 404 - 0 0 7 - "-" "-" "-" "shop.test" "10.0.0.9:80"` + "\n", ""},
		{typed("stream.v3.StderrAccessLog", pathLine), "", "/a?b\n"},
		{toFile("/dev/stderr", `format: "%RESPONSE_CODE%\n"`), "", "404\n"},
		{toFile("/dev/stdout", "json_format "+fields), `{"code":404,"no":null}` + "\n", ""},
		{toFile("/dev/stdout", "typed_json_format "+fields), `{"code":404,"no":null}` + "\n", ""},
		{toStdout("log_format {omit_empty_values: true json_format " + fields + "}"), `{"code":404}` + "\n", ""},
		{toStdout(`log_format {omit_empty_values: true text_format_source {inline_string: "<%REQ(no)%>\n"}}`), "<>\n", ""},
		{toStdout(`log_format {text_format: "%REQ_WITHOUT_QUERY(:path)%\n" ` + noQuery + "}"), "/a\n", ""},
	}
	for _, tt := range tests {
		f := newFixture(t, nil)
		loggers, _ := f.start(tt.config)
		loggers.Log(entry("/a?b"))
		f.Close()
		if f.stdout.String() != tt.stdout || f.stderr.String() != tt.stderr {
			t.Errorf("%s\nwrote %q and %q, want %q and %q", tt.config, f.stdout.String(), f.stderr.String(), tt.stdout, tt.stderr)
		}
	}
}

func TestFilters(t *testing.T) {
	status := func(op string, code int) string {
		return fmt.Sprintf("status_code_filter {comparison {op: %s value {default_value: %d}}}", op, code)
	}
	pair := fmt.Sprintf("{filters {%s} filters {%s}}", status("EQ", 404), status("EQ", 200))
	// TCP has status 0, no headers and no flags; the request has 404 and NR. Both took 7 ms.
	for filter, want := range map[string]string{
		status("GE", 404): "/a\n", status("GE", 405): "", status("LE", 403): "-\n", status("NE", 0): "/a\n",
		"duration_filter {comparison {op: GE value {default_value: 7}}}": "/a\n-\n",
		"duration_filter {comparison {op: GE value {default_value: 8}}}": "",
		`response_flag_filter {}`:                                     "/a\n",
		`response_flag_filter {flags: ["UF", "NR"]}`:                  "/a\n",
		`response_flag_filter {flags: ["LH"]}`:                        "",
		`header_filter {header {name: ":path" exact_match: "/a"}}`:    "/a\n",
		`header_filter {header {name: ":path" present_match: false}}`: "-\n",
		`not_health_check_filter {}`:                                  "/a\n-\n",
		"and_filter " + pair:                                          "",
		"or_filter " + pair:                                           "/a\n",
	} {
		f := newFixture(t, nil)
		loggers, _ := f.start("filter {" + filter + "} " + toStdout(pathLine))
		request, tcp := entry("/a"), entry("")
		request.Info.Flags = message.NoRouteFound
		tcp.Request, tcp.Response = nil, nil
		loggers.Log(request)
		loggers.Log(tcp)
		f.Close()
		if got := f.stdout.String(); got != want {
			t.Errorf("%s logged %q, want %q", filter, got, want)
		}
	}
}

func TestProblems(t *testing.T) {
	dir := t.TempDir()
	for config, want := range map[string]string{
		toFile(filepath.Join(dir, "no", "a.log"), ""): "[0].typed_config.path: the log's folder cannot be used",
		toFile(dir, ""): "is a folder",
		`name: "a"`:     "no type is given",
		`typed_config {type_url: "type.googleapis.com/a.GrpcLog"}`:                             "type a.GrpcLog is not supported as an access log",
		toStdout(`log_format {text_format: "%NOPE%"}`):                                         "log_format.text_format: format command %NOPE%",
		toStdout(`log_format {json_format {fields {key: "a" value {string_value: "%"}}}}`):     `json_format["a"]`,
		toStdout(`log_format {formatters {typed_config {type_url: "type.googleapis.com/a"}}}`): "not supported as a formatter",
	} {
		_, resource := newFixture(t, nil).compile(config)
		compiletest.WantProblem(t, resource, want)
	}
}

func TestFileIsOpenedOnStartAndShared(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, path := newFixture(t, nil), filepath.Join(t.TempDir(), "a.log")
		first, firstResource := f.compile(toFile(path, pathLine))
		if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
			t.Fatalf("after compiling alone: %v, want no file", err)
		}
		compiletest.Start(t, firstResource)
		if info, err := os.Stat(path); err != nil || info.Mode().Perm()&^0o640 != 0 {
			t.Fatalf("file = %v, %v, want mode 0640 at most", info, err)
		}
		second, secondResource := f.start(toFile(filepath.Dir(path)+"/./a.log", pathLine))
		if first[0].output.(*textOutput).sink.Load() != second[0].output.(*textOutput).sink.Load() {
			t.Error("one file has two sinks")
		}

		first.Log(entry("/1"))
		firstResource.Release()
		second.Log(entry("/2"))
		secondResource.Release()
		synctest.Wait()
		second.Log(entry("/late"))
		wantFile(t, path, "/1\n/2\n")
		if f.count("write_completed") != 2 || f.count("write_dropped") != 1 {
			t.Errorf("completed %d and dropped %d, want 2 and 1", f.count("write_completed"), f.count("write_dropped"))
		}

		third, _ := f.start(toFile(path, pathLine))
		third.Log(entry("/3"))
		settle()
		wantFile(t, path, "/1\n/2\n/3\n")
	})
}

func TestStartFailsIfTheFileCannotBeOpened(t *testing.T) {
	dir := t.TempDir()
	_, resource := newFixture(t, nil).compile(toFile(filepath.Join(dir, "a.log"), ""))
	if err := os.Remove(dir); err != nil {
		t.Fatal(err)
	}
	if err := resource.Start(); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("start = %v, want a missing file", err)
	}
}

func TestReopen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, path := newFixture(t, nil), filepath.Join(t.TempDir(), "a.log")
		loggers, _ := f.start(toFile(path, pathLine))
		loggers.Log(entry("/1"))
		settle()
		if err := errors.Join(os.Rename(path, path+".1"), os.Mkdir(path, 0o700)); err != nil {
			t.Fatal(err)
		}
		f.Reopen() // A folder is in the way.
		loggers.Log(entry("/2"))
		settle()
		if err := os.Remove(path); err != nil {
			t.Fatal(err)
		}
		f.Reopen()
		loggers.Log(entry("/3"))
		settle()
		wantFile(t, path+".1", "/1\n/2\n")
		wantFile(t, path, "/3\n")
		if got := f.count("reopen_failed"); got != 1 {
			t.Errorf("reopen_failed = %d, want 1", got)
		}
	})
}

type writerFunc func([]byte) (int, error)

func (w writerFunc) Write(p []byte) (int, error) { return w(p) }

func TestStalledSinkDelaysNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		resume := make(chan struct{})
		f := newFixture(t, writerFunc(func(p []byte) (int, error) { <-resume; return len(p), nil }))
		loggers, _ := f.start(toStdout(pathLine))
		loggers.Log(entry("/stuck"))
		settle()

		const lineSize, excess = 64 << 10, 3
		began := time.Now()
		for range maxBuffered/lineSize + excess {
			loggers.Log(entry(strings.Repeat("a", lineSize-1)))
		}
		f.Close()
		if took := time.Since(began); took != closeTimeout || f.count("write_dropped") != excess {
			t.Errorf("took %v and dropped %d, want %v and %d", took, f.count("write_dropped"), closeTimeout, excess)
		}
		close(resume)
		synctest.Wait()
		if got := f.warnings.String(); !strings.Contains(got, "stalled") || !strings.Contains(got, "too slowly") {
			t.Errorf("warnings = %q", got)
		}
	})
}

func TestFailedWritesAreCountedAndWarnedOfOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, writerFunc(func([]byte) (int, error) { return 0, errors.New("disk full") }))
		loggers, _ := f.start(toStdout(pathLine))
		for range 3 {
			loggers.Log(entry("/a"))
			settle()
		}
		if failed, warned := f.count("write_failed"), strings.Count(f.warnings.String(), "disk full"); failed != 3 || warned != 1 {
			t.Errorf("failed %d times with %d warnings, want 3 and 1", failed, warned)
		}
	})
}

func TestConcurrentLinesStayWhole(t *testing.T) {
	f := newFixture(t, nil)
	loggers, _ := f.start(toStdout(pathLine))
	path := "/" + strings.Repeat("abc", 100)
	var group sync.WaitGroup
	for range 8 {
		group.Go(func() {
			for range 500 {
				loggers.Log(entry(path))
			}
		})
	}
	group.Wait()
	f.Close()
	if got := f.stdout.String(); got != strings.Repeat(path+"\n", 4000) {
		t.Errorf("wrote %d bytes that are not 4000 whole lines", len(got))
	}
}

func TestConcealedPlacesAddUp(t *testing.T) {
	f := newFixture(t, nil)
	loggers, _ := f.start(toStdout(pathLine))
	for _, param := range []string{"a", "b"} {
		resource := compiletest.NewResource(t)
		f.Conceal(resource.Scope(), format.TokenPlaces{Params: []string{param}})
		compiletest.Start(t, resource)
		resource.Release()
	}
	f.Conceal(compiletest.NewResource(t).Scope(), format.TokenPlaces{Params: []string{"unstarted"}})

	loggers.Log(entry("/?a=1&b=2&unstarted=3"))
	f.Close()
	if got, want := f.stdout.String(), "/?a=[redacted]&b=[redacted]&unstarted=3\n"; got != want {
		t.Errorf("entry = %q, want %q", got, want)
	}
}
