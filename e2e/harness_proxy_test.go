package e2e

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// secretMark starts every secret that tests make. No proxy's output may ever hold it.
const secretMark = "canary-secret-"

func newSecret() string { return secretMark + rand.Text() }

// proxy is a running binary.
type proxy struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr output
	exited         chan struct{}
	adminURL       string
}

// startProxy runs the binary on a bootstrap, and waits until it is ready.
func startProxy(t *testing.T, bootstrap string, flags ...string) *proxy {
	t.Helper()
	p := launchProxy(t, bootstrap, flags...)
	p.waitReady()
	return p
}

// launchProxy waits only for the admin port. When the test ends, the proxy has to exit
// with 0 on SIGTERM, and to have shown no secret although it logged at the finest level.
func launchProxy(t *testing.T, bootstrap string, flags ...string) *proxy {
	t.Helper()
	addressFile := filepath.Join(t.TempDir(), "admin")
	args := []string{"-c", writeFile(t, "envoy.yaml", withQUICTwins(t, bootstrap)), "-l", "trace", "--drain-time-s", "0", "--admin-address-path", addressFile}
	p := &proxy{t: t, cmd: sendling(t, append(args, flags...)...), exited: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	if err := p.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		_ = p.cmd.Wait()
		close(p.exited)
	}()
	t.Cleanup(p.stopAndInspect)
	t.Cleanup(p.inspectAdminPages)
	eventually(t, "the admin port is bound", func() bool {
		if p.hasExited() {
			t.Fatalf("the proxy exited at once, given:\n%s", bootstrap)
		}
		address, _ := os.ReadFile(addressFile)
		p.adminURL = "http://" + string(address)
		return len(address) > 0
	})
	return p
}

func (p *proxy) hasExited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

func (p *proxy) inspectAdminPages() {
	if p.hasExited() || p.t.Failed() {
		return
	}
	for _, page := range []string{
		"/config_dump", "/stats", "/stats/prometheus", "/ready/waiting", "/config_notes",
		"/server_info", "/runtime", "/control_plane", "/certs", "/clusters", "/status.json",
	} {
		wantNoSecret(p.t, page, p.admin(page).body)
	}
}

func (p *proxy) stopAndInspect() {
	t := p.t
	_ = p.cmd.Process.Signal(syscall.SIGTERM)
	select {
	case <-p.exited:
	case <-time.After(patience):
		// This makes it print its goroutines.
		_ = p.cmd.Process.Signal(syscall.SIGQUIT)
		<-p.exited
	}
	wantEqual(t, "exit code", p.cmd.ProcessState.ExitCode(), 0)
	wantNoSecret(t, "standard output", p.stdout.String())
	wantNoSecret(t, "the log", p.stderr.String())
	if strings.Contains(p.stderr.String(), "panicked") {
		t.Error("the proxy recovered from a panic")
	}
	if t.Failed() {
		t.Logf("the proxy's log:\n%s", p.stderr.String())
	}
}

func wantNoSecret(t *testing.T, where, text string) {
	t.Helper()
	for _, mark := range []string{secretMark, "-----BEGIN PRIVATE"} {
		inBase64 := base64.StdEncoding.EncodeToString([]byte(mark[:len(mark)/3*3]))
		if strings.Contains(text, mark) || strings.Contains(text, inBase64) {
			t.Errorf("%s shows a secret:\n%s", where, text)
		}
	}
}

func (p *proxy) waitReady() {
	p.t.Helper()
	eventually(p.t, "the proxy is ready", func() bool { return p.admin("/ready").status == http.StatusOK })
}

// waitLog waits for one line of the log to hold all of the parts.
func (p *proxy) waitLog(parts ...string) {
	p.t.Helper()
	p.stderr.waitLine(p.t, parts...)
}

func (p *proxy) admin(path string) reply {
	p.t.Helper()
	c := &client{t: p.t, base: p.adminURL, http: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}}
	return c.get(path)
}

// stat returns a counter or gauge, or -1 if there is none of that name.
func (p *proxy) stat(name string) int {
	p.t.Helper()
	for line := range strings.Lines(p.admin("/stats").body) {
		if value, ok := strings.CutPrefix(line, name+": "); ok {
			return must(strconv.Atoi(strings.TrimSpace(value)))(p.t)
		}
	}
	return -1
}

func (p *proxy) waitStat(name string, want int) {
	p.t.Helper()
	eventually(p.t, name+" is "+strconv.Itoa(want), func() bool { return p.stat(name) == want })
}

// address returns where the named listener is bound.
func (p *proxy) address(listener string) string {
	p.t.Helper()
	for line := range strings.Lines(p.admin("/listeners").body) {
		if address, ok := strings.CutPrefix(line, listener+"::"); ok {
			address = strings.TrimSpace(address)
			if hasQUICTwins(p.t) && !strings.HasSuffix(listener, quicTwinSuffix) {
				registerQUICTwin(p.t, address, func() string { return p.address(listener + quicTwinSuffix) })
			}
			return address
		}
	}
	p.t.Fatalf("there is no listener %q", listener)
	return ""
}

// output collects what a process writes.
type output struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

// waitLine returns the first line that holds all of the parts.
func (o *output) waitLine(t *testing.T, parts ...string) (found string) {
	t.Helper()
	eventually(t, "a line has "+strings.Join(parts, " and "), func() bool {
		for found = range strings.Lines(o.String()) {
			if !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(found, part) }) {
				return true
			}
		}
		return false
	})
	return found
}
