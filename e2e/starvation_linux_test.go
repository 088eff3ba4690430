package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestStarvedOfDescriptors(t *testing.T) {
	t.Parallel()
	first, second := newSecret(), newSecret()
	up, token := startUpstream(t, nil), writeFile(t, "token", first)
	p := startProxy(t, bootstrap{
		listeners: []listener{{filters: []string{injector("{name: token}")}, routes: []string{"{match: {prefix: /cold}, route: {cluster: cold}}", otherRoutes}}},
		clusters:  []cluster{up.cluster(h2), {name: "cold", endpoints: []string{up.address()}}},
		secrets:   []string{staticToken("token", fmt.Sprintf("{filename: %q}", token))},
	}.String())
	address := p.address("in")
	open := dialRaw(t, address)
	get := func(path string) reply { return open.send("GET " + path + " HTTP/1.1\r\nhost: a\r\n\r\n").reply() }
	get("/").want(t, 200, "ok")

	const limit = 48
	p.setLimit(unix.RLIMIT_NOFILE, limit)
	var crowd []*rawConn
	for range limit {
		crowd = append(crowd, dialRaw(t, address))
	}
	p.waitLog("cannot accept connections", "too many open files")
	p.setLimit(unix.RLIMIT_NOFILE, 3) // One that a closing connection frees is of no use either.
	waiting := dialRaw(t, address).send("GET /cold HTTP/1.1\r\nhost: a\r\n\r\n")

	wantRefusalSaying(t, get("/cold"), http.StatusServiceUnavailable, "Too many open files")
	if err := os.WriteFile(token, []byte(second), 0o600); err != nil {
		t.Fatal(err)
	}
	p.waitLog("the last good value stays in use", "too many open files")
	get("/").want(t, 200, "ok")
	wantContains(t, "the credential", up.last(t).Header.Get("Authorization"), first)

	for _, conn := range crowd {
		_ = conn.Close()
	}
	p.setLimit(unix.RLIMIT_NOFILE, 4*limit)
	waiting.reply().want(t, 200, "ok")
	eventually(t, "the new token is in use", func() bool {
		get("/").want(t, 200, "ok")
		return strings.Contains(up.last(t).Header.Get("Authorization"), second)
	})
}

// lowestFreeDescriptor is the number that the process would get for its next file.
func (p *proxy) lowestFreeDescriptor() (fd uint64) {
	for ; ; fd++ {
		if _, err := os.Lstat(fmt.Sprintf("/proc/%d/fd/%d", p.cmd.Process.Pid, fd)); err != nil {
			return fd
		}
	}
}

func TestStarvedReloadIsTriedAgain(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := f.startAPI(nil)
	file := []string{tokenFromFile, "upstreams:", rulesEntry(api.address(), "allow: /old")}
	e := f.serve(file...)
	file[2] = rulesEntry(api.address(), "allow: /new")
	// There is room to read the file, so its change is seen, but not for its ports.
	const room, ports = 3, 24
	for i := range ports {
		file = append(file, rulesEntry(fmt.Sprintf("host%d.test", i), "local_port: 0"))
	}
	e.setLimit(unix.RLIMIT_NOFILE, e.lowestFreeDescriptor()+room)
	f.configure(file...)
	e.waitLog("the changed file", "too many open files")

	e.setLimit(unix.RLIMIT_NOFILE, 8*ports)
	e.waitLog("configuration reloaded")
	e.clientOf("https://"+api.address(), h1, nil).get("/new").want(t, 200, "ok")
}

func TestStarvedOfLogReaders(t *testing.T) {
	t.Parallel()
	fifo := filepath.Join(t.TempDir(), "fifo")
	if err := unix.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	defer must(os.OpenFile(fifo, os.O_RDWR, 0))(t).Close()
	const filled = `log_format: {text_format_source: {inline_string: "%REQ(x-fill)%\n"}}`
	const silent = "grpc_service: {envoy_grpc: {cluster_name: silent}, timeout: 3600s}"
	logs := list(
		extension("out", "access_loggers.stream.v3.StdoutAccessLog", filled),
		extension("err", "access_loggers.stream.v3.StderrAccessLog", filled),
		extension("fifo", "access_loggers.file.v3.FileAccessLog", filled, "path: "+fifo),
		extension("als", "access_loggers.grpc.v3.HttpGrpcAccessLogConfig", "additional_request_headers_to_log: [x-fill]", "common_config: {log_name: edge, "+silent+"}"),
		otelLog(silent, `body: {string_value: "%REQ(x-fill)%"}`))
	tracing := `tracing: {provider: {name: otel, typed_config: {"@type": type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig, ` + silent + "}}}"
	p := startProxy(t, bootstrap{
		listeners: []listener{{manager: "access_log: " + logs + ", " + tracing, routes: []string{routeSaying("ok")}}},
		clusters:  []cluster{{name: "silent", endpoints: []string{floodSilentServer(t)}, protocol: h2}},
		fields:    "stats_flush_interval: 0.2s, stats_sinks: " + list(statsSink("StatsdSink", "tcp_cluster_name: silent"), otelSink(silent)),
	}.String(), "-l", "debug", "--log-format", "%v"+strings.Repeat(".", 40<<10))

	// The pipes fill, since what reads them waits for these locks.
	p.stdout.mu.Lock()
	p.stderr.mu.Lock()
	resume := sync.OnceFunc(func() {
		p.stdout.mu.Unlock()
		p.stderr.mu.Unlock()
	})
	defer resume()

	c, address, fill := p.client(h1), p.address("in"), strings.Repeat("x", 50_000)
	for range 250 {
		c.get("/", "x-fill", fill).want(t, 200, "ok")
		// The proxy's own log tells of this one.
		bad := dialRaw(t, address)
		wantEqual(t, "status", bad.send("\x00").reply().status, http.StatusBadRequest)
		_ = bad.Close()
	}
	for _, counter := range []string{
		"server.dropped_log_lines", "filesystem.write_dropped",
		"access_logs.grpc_access_log.logs_dropped", "access_logs.open_telemetry_access_log.logs_dropped",
	} {
		eventually(t, counter+" has risen", func() bool { return p.stat(counter) > 0 })
	}

	_ = p.cmd.Process.Signal(syscall.SIGUSR1)
	_ = p.cmd.Process.Signal(syscall.SIGTERM)
	eventually(t, "the proxy has exited", func() bool { return p.cmd.Process.Signal(syscall.Signal(0)) != nil })
	resume()
	receive(t, "the end of its output", p.exited)
}
